//! The addresses of our own HTTP servers, which serve health and metrics.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::keys::parse::{self, OFF};
use crate::keys::{Result, ScopedIp, Value};
use crate::text::cidr;

/// Where an HTTP server listens. With port 0 the kernel chooses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bind {
    pub hosts: Hosts,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hosts {
    Any,
    One(ScopedIp),
    /// This host's addresses in the network.
    Within(IpNet),
}

impl Bind {
    /// The address to bind. It is the IPv6 wildcard unless `hosts` names one address.
    pub fn address(self) -> SocketAddr {
        match self.hosts {
            Hosts::One(ip) => ip.with_port(self.port),
            Hosts::Any | Hosts::Within(_) => (Ipv6Addr::UNSPECIFIED, self.port).into(),
        }
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hosts {
            Hosts::Any => write!(f, ":{}", self.port),
            Hosts::One(ip) => write!(f, "{}:{}", ip.bracketed(), self.port),
            Hosts::Within(network) => write!(f, "{network}:{}", self.port),
        }
    }
}

/// Parses `off` or a list of addresses, in which `default_port` stands in for a missing port.
pub(crate) fn binds(default_port: u16) -> impl Fn(&Value) -> Result<Vec<Bind>> {
    move |value| {
        if value.is(OFF) {
            return Ok(Vec::new());
        }
        let binds = value.list(|item| bind(item, default_port))?;
        if binds.is_empty() {
            Err(value.error("is empty; write an address, or off"))
        } else {
            Ok(binds)
        }
    }
}

fn bind(value: &Value, default_port: u16) -> Result<Bind> {
    let invalid = || value.invalid("is not one of off, IP, IP:port, :port, CIDR or CIDR:port");
    let hosts = |text: &str| -> Result<_> {
        let one = ScopedIp::read(text, value)?.map(Hosts::One);
        Ok(one.or_else(|| cidr(text).map(Hosts::Within)))
    };
    let text = value.text()?;
    if let Some(hosts) = hosts(text)? {
        return Ok(Bind {
            hosts,
            port: default_port,
        });
    }
    // This also takes the bare IPv6 address that a shell makes of `$HOST_IP:10256`.
    let (host, port) = text.rsplit_once(':').ok_or_else(invalid)?;
    let hosts = if host.is_empty() {
        Hosts::Any
    } else {
        hosts(host)?.ok_or_else(invalid)?
    };
    Ok(Bind {
        hosts,
        port: parse::port_number(port).ok_or_else(invalid)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::Origin;

    fn read(text: &str) -> Result<Bind> {
        bind(&Value::new(text, Origin::Default), 7)
    }

    #[test]
    fn bind_addresses_take_every_form() {
        for (text, shown) in [
            ("10.0.0.1", "10.0.0.1:7"),
            (":9", ":9"),
            ("::", "[::]:7"),
            ("[::1]:9", "[::1]:9"),
            ("fd00::1:10256", "[fd00::1]:10256"),
            ("fe80::1%1", "[fe80::1%lo]:7"),
            ("fe80::1%lo:9", "[fe80::1%lo]:9"),
            ("10.1.2.3/8", "10.0.0.0/8:7"),
            ("fd00::/64:9", "fd00::/64:9"),
            ("[fd00::/64]:9", "fd00::/64:9"),
        ] {
            assert_eq!(read(text).unwrap().to_string(), shown);
        }
        for text in [
            "9",
            "localhost:9",
            "10.0.0.1:",
            "10.0.0.1:70000",
            "10.0.0.0/33",
        ] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
