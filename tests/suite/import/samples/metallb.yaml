apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata: { name: office, namespace: metallb-system }
spec:
  addresses: [192.0.2.16/28, 192.0.2.240/28, "2001:db8::100/124"]
---
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata:
  name: public
  labels: { zone: dmz }
spec:
  addresses:
    - 203.0.112.0/23
  autoAssign: false
  avoidBuggyIPs: true
  serviceAllocation:
    priority: 5
    namespaces: [shop]
    serviceSelectors:
      - matchLabels: { tier: front }
        matchExpressions: [{ key: track, operator: NotIn, values: [canary, test] }]
---
apiVersion: metallb.io/v1beta1
kind: BGPAdvertisement
metadata: { name: all }
spec:
  ipAddressPools: [office]
  ipAddressPoolSelectors: [{ matchLabels: { zone: dmz } }]
---
apiVersion: metallb.io/v1beta2
kind: BGPPeer
metadata: { name: router }
spec: { myASN: 64513, peerASN: 64512, peerAddress: 192.0.2.1, holdTime: 30s, bfdProfile: fast }
---
apiVersion: metallb.io/v1beta1
kind: BFDProfile
metadata: { name: fast }
spec: { receiveInterval: 100 }
