//! The rules for every call that a user's definition makes: no redirects, an optional allow-list, and never a
//! link-local address or Downbeat's own listener, whatever a name resolves to.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use downbeat_core::invalid::causes;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, Response};
use url::{Host, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps a long wait's connection open through firewalls, and shows within a minute that its peer is gone.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const KEEP_ALIVE_RETRIES: u32 = 3;
/// Where AWS serves instance metadata over IPv6. It is not link-local, but it is guarded for the same reason.
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Forbidden {
    #[error("{0} is a link-local address, which Downbeat never calls")]
    LinkLocal(IpAddr),
    #[error("{0} is Downbeat's own listener, which it never calls")]
    OwnListener(SocketAddr),
    #[error("{0} is not among the allowed hosts")]
    NotAllowed(String),
}

/// `is_ours` says whether an address belongs to this machine.
pub fn check_address(
    target: SocketAddr,
    listener: Option<SocketAddr>,
    is_ours: impl Fn(IpAddr) -> bool,
) -> Result<(), Forbidden> {
    let ip = target.ip().to_canonical();
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local() || ip == METADATA_V6,
    };
    let reaches = |listener: SocketAddr| match listener.ip().to_canonical() {
        _ if listener.port() != target.port() => false,
        everywhere if everywhere.is_unspecified() => ip.is_loopback() || ip.is_unspecified() || is_ours(ip),
        bound => ip == bound || ip.is_unspecified(),
    };
    match listener {
        _ if is_link_local => Err(Forbidden::LinkLocal(ip)),
        Some(listener) if reaches(listener) => Err(Forbidden::OwnListener(target)),
        _ => Ok(()),
    }
}

/// Binding sends nothing, and works only for an address of this machine.
fn can_bind(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// A resolver is not told the port, so each client has one that assumes its own.
struct Resolver {
    port: u16,
    listener: Option<SocketAddr>,
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let Resolver { port, listener } = *self;
        Box::pin(async move {
            let addresses: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            for address in &addresses {
                check_address(SocketAddr::new(address.ip(), port), listener, can_bind)?;
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

pub(crate) struct Outbound {
    client: Client,
    /// For URLs with the same port as Downbeat's own listener.
    same_port_client: Client,
    listener: Option<SocketAddr>,
    allowed_hosts: Vec<String>,
}

pub(crate) fn client_builder() -> reqwest::ClientBuilder {
    let builder = Client::builder().user_agent(concat!("downbeat/", env!("CARGO_PKG_VERSION")));
    // A proxy would resolve names out of the rules' sight.
    builder
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        // Its retries are only for HTTP/2, and it would copy every request in case of one.
        .retry(reqwest::retry::never().max_retries_per_request(0))
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(KEEP_ALIVE)
        .tcp_keepalive_interval(KEEP_ALIVE)
        .tcp_keepalive_retries(KEEP_ALIVE_RETRIES)
        .pool_idle_timeout(Duration::from_secs(30))
}

impl Outbound {
    pub fn new(listener: Option<SocketAddr>, allowed_hosts: Vec<String>) -> reqwest::Result<Outbound> {
        let client = |port| client_builder().dns_resolver(Resolver { port, listener }).build();
        Ok(Outbound {
            client: client(0)?,
            same_port_client: client(listener.map_or(0, |own| own.port()))?,
            listener,
            allowed_hosts,
        })
    }

    /// All that can be checked without resolving a name.
    pub fn check(&self, url: &Url) -> Result<(), Forbidden> {
        if !self.allowed_hosts.is_empty() && !downbeat_runner::lists_host(&self.allowed_hosts, url) {
            return Err(Forbidden::NotAllowed(url.authority().to_owned()));
        }
        let ip: IpAddr = match url.host() {
            Some(Host::Ipv4(ip)) => ip.into(),
            Some(Host::Ipv6(ip)) => ip.into(),
            _ => return Ok(()),
        };
        check_address(SocketAddr::new(ip, url.port_or_known_default().unwrap_or(0)), self.listener, can_bind)
    }

    pub fn client_for(&self, url: &Url) -> Result<&Client, Forbidden> {
        self.check(url)?;
        let same_port = self.listener.is_some_and(|own| Some(own.port()) == url.port_or_known_default());
        Ok(if same_port { &self.same_port_client } else { &self.client })
    }
}

pub(crate) fn is_forbidden(error: &reqwest::Error) -> bool {
    causes(error).any(|cause| cause.is::<Forbidden>())
}

/// Why a call failed, without its URL, which may hold a token.
pub(crate) fn explain(error: &reqwest::Error) -> String {
    let root = causes(error).skip(1).last().map(|cause| format!(": {cause}")).unwrap_or_default();
    match error {
        _ if is_forbidden(error) => format!("the call was refused{root}"),
        _ if error.is_connect() => format!("could not connect{root}"),
        _ if error.is_timeout() => "no answer in time".to_owned(),
        _ if error.is_builder() => format!("the request could not be built{root}"),
        _ => format!("the connection failed{root}"),
    }
}

/// Reads a reply's body, and stops as soon as it is longer than `most` bytes.
pub(crate) async fn read_body(response: &mut Response, most: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() <= most
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(target: &str, listener: &str) -> Result<(), Forbidden> {
        check_address(target.parse().unwrap(), listener.parse().ok(), |ip| ip.to_string() == "192.0.2.7")
    }

    #[test]
    fn link_local_addresses_are_refused_however_they_are_written() {
        for target in ["169.254.169.254:80", "[::ffff:169.254.0.1]:443", "[fe80::1]:80", "[fd00:ec2::254]:80"] {
            assert!(matches!(verdict(target, ""), Err(Forbidden::LinkLocal(_))), "{target}");
        }
    }

    #[test]
    fn the_own_listener_is_refused_and_its_neighbours_are_not() {
        let cases = [
            ("127.0.0.1:8080", "127.0.0.1:8080", false),
            ("0.0.0.0:8080", "127.0.0.1:8080", false),
            ("[::ffff:127.0.0.1]:8080", "127.0.0.1:8080", false),
            ("127.0.0.9:8080", "0.0.0.0:8080", false),
            ("192.0.2.7:8080", "0.0.0.0:8080", false),
            ("192.0.2.8:8080", "0.0.0.0:8080", true),
            ("127.0.0.2:8080", "127.0.0.1:8080", true),
            ("127.0.0.1:9000", "127.0.0.1:8080", true),
        ];
        for (target, listener, allowed) in cases {
            assert_eq!(verdict(target, listener).is_ok(), allowed, "{target} beside {listener}");
        }
    }
}
