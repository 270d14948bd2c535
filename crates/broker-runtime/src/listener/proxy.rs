//! The PROXY protocol, in which a load balancer says whose connection it is passing on.

use std::io;
use std::net::SocketAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

const V1_PREFIX: &[u8] = b"PROXY ";
const V1_MAX_BYTES: usize = 107;
/// The 12-byte signature, version and command, address family, and a 2-byte length.
const V2_FIXED_BYTES: usize = 16;

/// Reads a header of either version, and not a byte past it. Returns `None` if the connection is
/// the balancer's own, as a health check is.
pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let mut header = vec![0; V1_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    if header == V1_PREFIX {
        while !header.ends_with(b"\n") && header.len() < V1_MAX_BYTES {
            header.push(stream.read_u8().await?);
        }
        source_v1(&header)
    } else if v2::PROTOCOL_PREFIX.starts_with(&header) {
        header.resize(V2_FIXED_BYTES, 0);
        stream.read_exact(&mut header[V1_PREFIX.len()..]).await?;
        let length = u16::from_be_bytes([header[V2_FIXED_BYTES - 2], header[V2_FIXED_BYTES - 1]]);
        stream.take(length.into()).read_to_end(&mut header).await?;
        source_v2(&header)
    } else {
        Err(io::Error::other("the connection starts with none, and this listener needs one"))
    }
}

fn source_v1(header: &[u8]) -> io::Result<Option<SocketAddr>> {
    // The protocol says to ignore the rest of the line after UNKNOWN.
    if header.starts_with(b"PROXY UNKNOWN") && header.ends_with(b"\r\n") {
        return Ok(None);
    }
    Ok(match v1::Header::try_from(header).map_err(io::Error::other)?.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

fn source_v2(header: &[u8]) -> io::Result<Option<SocketAddr>> {
    let header = v2::Header::try_from(header).map_err(io::Error::other)?;
    Ok(match header.addresses {
        _ if header.command == v2::Command::Local => None,
        v2::Addresses::IPv4(ends) => Some((ends.source_address, ends.source_port).into()),
        v2::Addresses::IPv6(ends) => Some((ends.source_address, ends.source_port).into()),
        v2::Addresses::Unspecified | v2::Addresses::Unix(_) => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v2(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
        let length = (rest.len() as u16).to_be_bytes();
        [b"\r\n\r\n\0\r\nQUIT\n", &[0x20 | command, family][..], &length, rest].concat()
    }

    fn headers() -> Vec<(Vec<u8>, Option<&'static str>)> {
        let ipv4 = [192, 0, 2, 1, 192, 0, 2, 9, 0, 7, 7, 91];
        let ipv6 = [&1_u128.to_be_bytes()[..], &[0; 16], &[0, 7, 7, 91]].concat();
        vec![
            (b"PROXY TCP4 192.0.2.1 192.0.2.9 7 1883\r\n".into(), Some("192.0.2.1:7")),
            (b"PROXY TCP6 2001:db8::1 ::1 7 1883\r\n".into(), Some("[2001:db8::1]:7")),
            (b"PROXY UNKNOWN\r\n".into(), None),
            (b"PROXY UNKNOWN ::1 ::2 65535 65535\r\n".into(), None),
            (v2(1, 0x11, &ipv4), Some("192.0.2.1:7")),
            (v2(1, 0x11, &[&ipv4[..], &[0xEA, 0, 2, 1, 2]].concat()), Some("192.0.2.1:7")),
            (v2(1, 0x21, &ipv6), Some("[::1]:7")),
            (v2(0, 0x11, &ipv4), None),
            (v2(0, 0, &[]), None),
        ]
    }

    #[tokio::test]
    async fn a_header_gives_its_source_and_leaves_what_follows() {
        for (header, source) in headers() {
            let mut stream = &[&header[..], b"\x10\r\n"].concat()[..];
            assert_eq!(read(&mut stream).await.unwrap(), source.map(|text| text.parse().unwrap()));
            assert_eq!(stream, b"\x10\r\n");
        }
    }

    #[tokio::test]
    async fn a_header_that_is_cut_or_endless_is_refused_and_no_damage_panics() {
        for (header, _) in headers() {
            for at in 0..header.len() {
                assert!(read(&mut &header[..at]).await.is_err(), "{header:?} cut at {at}");
                for byte in [0, b' ', b'\r', b'\n', 0xC3, 0xFF] {
                    let mut damaged = header.clone();
                    damaged[at] = byte;
                    let _ = read(&mut &damaged[..]).await;
                }
            }
        }
        assert!(read(&mut V1_PREFIX.chain(tokio::io::repeat(b'1'))).await.is_err());
    }
}
