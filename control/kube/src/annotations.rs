//! Reads `ringway/KEY` and `ringway/KEY.PORT` into the listener and pool keys of each port.

use ringway_config::keys::{Origin, Section, Table, Value, parse_argument};
use ringway_config::load::lint;
use ringway_config::load::service_defaults::{Defaults, Rules, all_keys};
use ringway_config::schema::{KubernetesRole, Listener, Pool};
use ringway_config::text::{quote, suggest};
use ringway_lb::Protocol;

use crate::objects::{ANNOTATION_PREFIX, Port, Service, Slice};
use crate::tenancy::{self, Backends};
use crate::warning::{EventReason, Warning};

/// OpenStack's annotation for the PROXY protocol, which the edge role reads as `send-proxy`.
pub(crate) const OPENSTACK_PROXY: &str = "loadbalancer.openstack.org/proxy-protocol";

/// An annotation whose key is known, and that applies to at least one of the Service's ports.
struct Annotation<'a> {
    name: &'a str,
    key: &'static str,
    port: Option<&'a str>,
    value: Value,
    /// Whether the value was invalid, and was replaced by one that closes the ports.
    is_replaced: bool,
    /// The length of the annotation's text.
    len: usize,
    /// The port that the health check probes, if it names one.
    probe_port: Option<u16>,
}

/// Returns the rules of each of the Service's ports, in order. Annotations that cannot be applied
/// are reported in `warnings`.
pub(crate) fn annotate(
    defaults: &Defaults,
    service: &Service,
    slices: &[Slice],
    role: KubernetesRole,
    warnings: &mut Vec<Warning>,
) -> Vec<Rules> {
    let is_edge = role == KubernetesRole::Edge;
    let backends = Backends {
        slices,
        uses_node_ports: is_edge,
    };
    let ports = &service.ports[..];
    // The node role ignores the annotations of a Service that the edge role has claimed.
    let applies = is_edge || !service.is_edge_claimed;
    let mut usable = Vec::new();
    for (name, text) in service.annotations.iter().filter(|_| applies) {
        match Annotation::read(name, text, ports) {
            Ok(annotation) => usable.extend(annotation.checked(ports, warnings)),
            Err(cause) => warnings.push(ignored(name, &cause)),
        }
    }
    // Sort the most specific annotation last, so that it wins. The order is: for the whole Service,
    // for a port number, for a port name.
    let is_name = |port: &str| ports.iter().any(|known| &*known.name == port);
    usable.sort_by_key(|annotation| annotation.port.map(is_name));

    let mut rules = Vec::with_capacity(ports.len());
    for port in ports {
        let mut own = Vec::new();
        for annotation in usable.iter().filter(|annotation| annotation.covers(port)) {
            match annotation.check_probe_port(service, port, backends) {
                Some(warning) => warnings.push(warning),
                None => own.push((annotation.key, &annotation.value)),
            }
        }
        rules.push(defaults.with(own.into_iter()));
    }
    for annotation in &usable {
        let mut covered: Vec<_> = ports.iter().zip(&rules).collect();
        covered.retain(|(port, _)| annotation.covers(port));
        let mismatch = annotation.protocol_mismatch(&covered);
        warnings.extend(mismatch.or_else(|| annotation.lint(&covered, backends)));
    }
    for (port, rules) in ports.iter().zip(&mut rules) {
        rules.fit(port.protocol);
    }
    rules
}

impl<'a> Annotation<'a> {
    fn read(name: &'a str, text: &str, ports: &[Port]) -> Result<Self, String> {
        let rest = match name {
            OPENSTACK_PROXY => "send-proxy",
            _ => name.strip_prefix(ANNOTATION_PREFIX).unwrap_or(name),
        };
        let (dashed, port) = match rest.split_once('.') {
            Some((key, port)) => (key, Some(port)),
            None => (rest, None),
        };
        let written = dashed.replace('-', "_");
        let Some(key) = all_keys().find(|key| key.eq_ignore_ascii_case(&written)) else {
            if Listener::has_key(&written) || Pool::has_key(&written) {
                return Err("that key cannot be set on a Service".to_owned());
            }
            let known: Vec<String> = all_keys().map(|key| key.replace('_', "-")).collect();
            let hint = suggest(dashed, known.iter().map(String::as_str));
            return Err(format!("there is no such key; {hint}"));
        };
        let annotation = Self {
            name,
            key,
            port,
            value: parse_argument(text, Origin::Default),
            is_replaced: false,
            len: text.len(),
            probe_port: None,
        };
        match port {
            Some(port) if !ports.iter().any(|known| annotation.covers(known)) => {
                let labels: Vec<String> = ports.iter().map(Port::label).collect();
                let hint = suggest(port, labels.iter().map(String::as_str));
                Err(format!("there is no port {}; {hint}", quote(port)))
            }
            _ => Ok(annotation),
        }
    }

    /// Validates the value, and drops the annotation if it is invalid. If dropping it would admit
    /// clients that it was meant to block, it is replaced by one that closes the ports.
    fn checked(mut self, ports: &[Port], warnings: &mut Vec<Warning>) -> Option<Self> {
        let cause = match self.check(ports) {
            Ok(Rules { pool, .. }) => {
                self.probe_port = pool.health.as_ref().and_then(|check| check.port.0);
                if let Some(change) = tenancy::raise_period(self.key, &pool, &mut self.value) {
                    let message = format!("{}: {change}", self.name);
                    warnings.push(Warning::new(EventReason::AnnotationLimited, message));
                }
                return Some(self);
            }
            Err(cause) => cause,
        };
        let closing = match self.key {
            "allow" => "none",
            "deny" => "0.0.0.0/0,::/0",
            _ => {
                warnings.push(ignored(self.name, &cause));
                return None;
            }
        };
        let message = format!("{} closes its ports until it is mended: {cause}", self.name);
        warnings.push(Warning::new(EventReason::InvalidAnnotation, message));
        self.value = Value::new(closing, Origin::Default);
        self.is_replaced = true;
        Some(self)
    }

    /// Parses this annotation by itself, within the limits of [`tenancy`].
    fn check(&self, ports: &[Port]) -> Result<Rules, String> {
        let covered = ports.iter().filter(|port| self.covers(port)).count();
        tenancy::check_size(self.key, self.len, covered)?;
        let table = self.value.table();
        if table.is_ok_and(|table| table.get("ca").is_some()) {
            return Err("`ca` names a file, which a Service may not".to_owned());
        }
        let mut keys = Table::default();
        keys.set(self.key, self.value.clone());
        Rules::parse(&keys).map_err(|error| error.without_key(self.key).to_string())
    }

    fn covers(&self, port: &Port) -> bool {
        self.port
            .is_none_or(|named| named == &*port.name || named == port.number.to_string())
    }

    /// Refuses a health check that would probe a port that is not the Service's.
    fn check_probe_port(
        &self,
        service: &Service,
        port: &Port,
        backends: Backends<'_>,
    ) -> Option<Warning> {
        const MAX_LISTED: usize = 12;
        let probed = self.probe_port?;
        let allowed = backends.probe_ports(service, port)?;
        if allowed.contains(&probed) {
            return None;
        }
        let listed = allowed.iter().take(MAX_LISTED);
        let listed: Vec<String> = listed.map(u16::to_string).collect();
        let cause = format!(
            "port {probed} of its backends is neither the Service's own nor the nodes' health \
             port; leave `port` out, or use one such as {}",
            listed.join(", ")
        );
        Some(ignored(self.name, &cause))
    }

    /// Warns if the annotation has no effect on the ports that it covers, or an unintended one.
    fn lint(&self, covered: &[(&Port, &Rules)], backends: Backends<'_>) -> Option<Warning> {
        let lacks: Option<Vec<&str>> = covered
            .iter()
            .map(|(port, rules)| rules.lack_of(self.key, backends.are_nodes(port)))
            .collect();
        if let Some([lacks, ..]) = lacks.as_deref() {
            let cause = format!("it has no effect without {lacks}");
            return Some(ignored(self.name, &cause));
        }
        let cause = match self.key {
            "deny" if !self.is_replaced => covered
                .iter()
                .find_map(|(_, rules)| lint::overruled_allow(&rules.listener)),
            "health" => lint::literal_escape(&self.value),
            _ => None,
        }?;
        let message = format!("{}: {cause}", self.name);
        Some(Warning::new(EventReason::DoubtfulAnnotation, message))
    }

    /// Warns if the key is for one protocol, and was put on ports of the other.
    fn protocol_mismatch(&self, covered: &[(&Port, &Rules)]) -> Option<Warning> {
        let is_for = |protocol: &Protocol| {
            Listener::keys_of(*protocol).contains(&self.key)
                || Pool::keys_of(*protocol).contains(&self.key)
        };
        let protocol = [Protocol::Tcp, Protocol::Udp].into_iter().find(is_for)?;
        let fits_some = covered
            .iter()
            .any(|(port, _)| port.protocol == Some(protocol));
        let name = self.name;
        if self.key != "send_proxy" {
            let protocol = protocol.to_string().to_uppercase();
            let cause = format!("it is for {protocol} ports, and names none");
            return (!fits_some).then(|| ignored(name, &cause));
        }
        let lacks_header = |(port, Rules { listener, .. }): &&(&Port, &Rules)| {
            port.protocol == Some(Protocol::Udp)
                && listener.send_proxy.is_some()
                && listener.send_proxy_udp.is_none()
        };
        let bare = covered.iter().filter(lacks_header);
        let bare: Vec<String> = bare.map(|(port, _)| port.to_string()).collect();
        if bare.is_empty() {
            return None;
        }
        let bare = bare.join(", ");
        let advice = format!(
            "for a PROXY v2 header on UDP, set {ANNOTATION_PREFIX}send-proxy-udp to every or first"
        );
        if fits_some {
            let message = format!(
                "{name} applies to the TCP ports only, and {bare} is served without a header; {advice}"
            );
            return Some(Warning::new(EventReason::ProxyProtocolSkipped, message));
        }
        let message = format!(
            "no port can take {name}, which is for TCP, so {bare} gets no header; {advice}"
        );
        Some(Warning::new(EventReason::ProxyProtocolUnusable, message))
    }
}

fn ignored(name: &str, cause: &str) -> Warning {
    Warning::new(
        EventReason::InvalidAnnotation,
        format!("{name} is ignored: {cause}"),
    )
}

#[cfg(test)]
mod tests {
    use ringway_lb::Balance;

    use super::*;
    use crate::tests::fixtures::defaults;

    /// Annotates a Service with the ports https (443/TCP), quic (443/UDP) and http (80/TCP).
    fn annotate(annotations: &[(&str, &str)]) -> (Vec<Rules>, Vec<Warning>) {
        let ports = [
            ("https", Protocol::Tcp, 443),
            ("quic", Protocol::Udp, 443),
            ("http", Protocol::Tcp, 80),
        ];
        let ports = ports.map(|(name, protocol, number)| Port {
            name: name.into(),
            protocol: Some(protocol),
            number,
            node_port: None,
        });
        let annotation = |&(key, text): &(&str, &str)| (format!("ringway/{key}"), text.to_owned());
        let service = Service {
            ports: ports.into(),
            annotations: annotations.iter().map(annotation).collect(),
            ..serde_json::from_str("{}").unwrap()
        };
        let mut warnings = Vec::new();
        let rules = super::annotate(
            &defaults(),
            &service,
            &[],
            KubernetesRole::Node,
            &mut warnings,
        );
        (rules, warnings)
    }

    #[test]
    fn a_name_beats_a_number_which_beats_the_service() {
        let (rules, warnings) = annotate(&[
            ("balance.quic", "maglev"),
            ("balance.443", "client_ip"),
            ("balance", "least_connections"),
        ]);
        let balances: Vec<_> = rules.iter().map(|rules| rules.pool.balance).collect();
        assert_eq!(
            balances,
            [
                Balance::ClientIp,
                Balance::Maglev,
                Balance::LeastConnections
            ]
        );
        assert_eq!(warnings, []);
    }

    #[test]
    fn each_mistake_names_its_cause_and_changes_nothing() {
        for (key, text, words) in [
            ("balanse", "maglev", "did you mean `balance`"),
            ("balance", "random", "\"random\" is not known"),
            ("balance.htps", "maglev", "no port \"htps\""),
            ("source-address", "10.0.0.1", "cannot be set on a Service"),
            ("shards", "1024", "cannot be set on a Service"),
            ("health", "{ kind = 'https', CA = 'x' }", "names a file"),
            (
                "health",
                "{ kind = 'command', command = 'true' }",
                "only be set in a configuration file",
            ),
            (
                "health",
                "{ address = '192.0.2.1' }",
                "only be set in a configuration file",
            ),
            ("agent", "9999", "cannot be set on a Service"),
            ("health", "{ kind = ", "not a TOML table"),
            ("udp-replies.http", "1", "for UDP ports"),
            ("connect-timeout.quic", "1s", "for TCP ports"),
        ] {
            let (rules, warnings) = annotate(&[(key, text)]);
            assert!(
                matches!(&warnings[..], [only] if only.message.contains(words)),
                "{key}: {warnings:?}"
            );
            assert_eq!(rules[0].pool, annotate(&[]).0[0].pool);
        }
    }

    #[test]
    fn a_bad_allow_or_deny_closes_only_its_ports() {
        for key in ["allow.http", "deny.http"] {
            let (rules, warnings) = annotate(&[(key, "10.0.0.0/33")]);
            let closed: Vec<_> = rules.iter().map(Rules::is_closed).collect();
            assert_eq!(closed, [false, false, true], "{key}");
            assert!(warnings[0].message.contains("closes its ports"));
        }
    }

    #[test]
    fn send_proxy_speaks_up_only_for_a_udp_port_left_bare() {
        let reasons = |annotations: &[(&str, &str)]| -> Vec<_> {
            annotate(annotations)
                .1
                .iter()
                .map(|w| format!("{:?}", w.reason))
                .collect()
        };
        assert_eq!(reasons(&[("send-proxy", "v2")]), ["ProxyProtocolSkipped"]);
        assert_eq!(
            reasons(&[("send-proxy.quic", "v2")]),
            ["ProxyProtocolUnusable"]
        );
        for quiet in [
            &[("send-proxy.https", "v2")][..],
            &[("send-proxy", "off")],
            &[("send-proxy", "v1"), ("send-proxy.quic", "off")],
            &[("send-proxy", "v2"), ("send-proxy-udp", "every")],
        ] {
            assert_eq!(reasons(quiet), [""; 0], "{quiet:?}");
        }
    }
}
