//! How settings name the hosts that calls go to.

use url::Url;

/// Whether a URL's host is among `hosts`, each written `host`, `host:port`, `*.domain` or `*`.
pub fn lists_host(hosts: &[String], url: &Url) -> bool {
    let names = [url.host_str().unwrap_or_default(), &host_and_port(url)];
    hosts.iter().map(|listed| listed.trim().to_ascii_lowercase()).any(|listed| {
        names.iter().any(|name| match listed.strip_prefix('*') {
            Some(domain) => domain.is_empty() || domain.starts_with('.') && name.ends_with(domain),
            None => **name == listed,
        })
    })
}

/// `host:port`, also where the URL leaves the port to its scheme.
pub fn host_and_port(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default())
}
