//! What an address, a host name or a header's name says about where a client is.

use std::net::{IpAddr, Ipv6Addr};

/// The address that a per-address limit counts. One IPv6 host can use any address of its /64.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

/// Splits `NAME[:PORT]`, as in a `Host` header.
pub fn split_port(host: &str) -> (&str, Option<u16>) {
    let split = host.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
    split.map_or((host, None), |(name, port)| (name, Some(port)))
}

/// The address, if the host name is an IPv4 address or an IPv6 address in brackets.
pub fn parse_ip(name: &str) -> Option<IpAddr> {
    name.trim_matches(['[', ']']).parse().ok()
}

/// Whether a host name can only lead to this machine.
pub fn is_loopback_name(name: &str) -> bool {
    // The log shows a wildcard listener as 0.0.0.0, and people paste that as the host.
    name.eq_ignore_ascii_case("localhost")
        || parse_ip(name).is_some_and(|ip| ip.to_canonical().is_loopback() || ip.is_unspecified())
}

/// Whether a header, named in lower case, shows that its request came through a proxy.
pub fn is_proxy_header(name: &str) -> bool {
    matches!(name, "forwarded" | "via" | "x-real-ip") || name.starts_with("x-forwarded-")
}
