# docs/helm.md is the guide.

image:
  # What deploy/container/build makes. Push it to your registry, and name that here.
  repository: localhost/ringway
  # An empty tag means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The API server's real address, such as https://192.0.2.1:6443. Empty for its ClusterIP, which
# cannot be used with node.replaceKubeProxy.
apiServer: ""

# The runtimes' default seccomp profile blocks io_uring, so Ringway uses epoll. For io_uring, put
# deploy/container/seccomp.json on each node as /var/lib/kubelet/seccomp/ringway.json, and write
# { type: Localhost, localhostProfile: ringway.json }.
seccompProfile:
  type: RuntimeDefault

# The I/O engine: auto, io_uring or epoll.
io: auto
logFormat: text
logLevel: info

# Metrics and the status page have no authentication. true serves them on each node's address, with
# a headless Service to find them by; false keeps them on its loopback.
exposeMetrics: true

# Serves Services on each node.
node:
  enabled: true
  # false serves only the Services labelled service.kubernetes.io/service-proxy-name=ringway.
  # true serves all, and is experimental.
  replaceKubeProxy: false
  # How Services are carried: proxy, kernel, or auto for kernel where a node has a NetworkPolicy engine
  # or a firewall.
  servicePath: auto
  # The cluster's pod networks, if pods get addresses outside their Node's podCIDRs.
  clusterCIDRs: []
  # The addresses that serve NodePorts: [primary], or CIDRs.
  nodePortAddresses: [primary]
  # The health and metrics ports. 0 means 7256 and 7249, or 10256 and 10249 when replacing kube-proxy.
  healthzPort: 0
  metricsPort: 0
  drainDelaySeconds: 0
  drainTimeoutSeconds: 25
  # More flags of `ringway run`, such as --balance=least_connections.
  extraArgs: []
  # How many nodes are upgraded at once, or a percentage.
  maxSurge: 1
  # A CPU limit sets the number of workers.
  resources:
    requests: { cpu: 100m, memory: 64Mi }
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations:
    - operator: Exists
  podAnnotations: {}
  podLabels: {}

# Gives addresses to LoadBalancer Services, and draws their traffic to the cluster. It runs on each
# node that nodeSelector matches. The keys that it shares with the node role mean the same.
edge:
  enabled: false
  # The addresses to give out: CIDRs, or ranges written FIRST-LAST.
  addressPool: []
  # More pools, by name. All keys but addresses may be left out:
  #   public:
  #     addresses: [203.0.113.10-203.0.113.20]
  #     autoAssign: false
  #     namespaces: [shop]
  #     serviceSelector: ["tier=front,track!=canary"]
  #     priority: 1
  addressPools: {}
  # auto leaves Services to the node's Service proxy where it can, so that pods see the client.
  # proxy proxies them all.
  edgePath: auto
  # How the addresses are announced: l2, route (by BGP), or off.
  announce: "off"
  # With l2, the device that holds them. Empty for the one on each address's subnet.
  announceInterface: ""
  # With route and some peers, the chart runs BIRD beside each replica. Without peers, run a BGP
  # daemon of your own.
  bgp:
    # The replicas' AS number.
    localASN: 0
    # The routers. Each gets the addresses of its own family. Only address and asn are needed:
    #   - { address: 192.0.2.1, asn: 64512, port: 179, password: secret, multihop: true }
    peers: []
    # How long a router goes on sending to a node that has lost power.
    holdTimeSeconds: 9
    # BFD notices that after three intervals. The routers must have it on too.
    bfd: false
    bfdIntervalMilliseconds: 300
    # Change it if another BGP daemon listens on the nodes.
    localPort: 179
    # A network with an IPv4 address of each node, which becomes its router ID. Empty for the lowest
    # address that is not the same on all nodes.
    routerIdFrom: ""
    # An image with BIRD 2 on its PATH. Empty for Ringway's, which has it if the host that built it did.
    image: ""
    resources:
      requests: { cpu: 10m, memory: 16Mi }
  # The class of the Services to take.
  loadBalancerClass: ringway/edge
  # Also take the LoadBalancer Services that name no class.
  claimClassless: false
  # The health and metrics ports. 0 means 7257 and 7250. Another release on the same nodes needs others.
  healthzPort: 0
  metricsPort: 0
  drainDelaySeconds: 2
  drainTimeoutSeconds: 25
  extraArgs: []
  maxSurge: 1
  resources:
    requests: { cpu: 100m, memory: 64Mi }
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []
  podAnnotations: {}
  podLabels: {}
