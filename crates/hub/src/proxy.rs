//! Which proxy a request goes through.

use percent_encoding::percent_decode_str;
use ureq::{Proxy, ProxyProtocol, http::Uri};

/// The proxy for each scheme, as the usual variables give it.
#[derive(Clone, Default)]
pub struct Proxies {
    https: Option<String>,
    http: Option<String>,
    /// The hosts that are reached directly, with commas between them.
    exceptions: String,
}

impl Proxies {
    pub fn from_variables(variable: impl Fn(&'static str) -> Option<String>) -> Self {
        let either = |lower, upper| variable(lower).or_else(|| variable(upper));
        let all = either("all_proxy", "ALL_PROXY");
        let http = either("http_proxy", "HTTP_PROXY");
        Self {
            https: either("https_proxy", "HTTPS_PROXY").or(all.clone()).or(http.clone()),
            http: http.or(all),
            exceptions: either("no_proxy", "NO_PROXY").unwrap_or_default(),
        }
    }

    /// A proxy that cannot be used is an error, since going around it may be what its user must avoid.
    /// The error does not quote the address, which may hold a password.
    pub fn choose(&self, target: &Uri) -> Result<Option<Proxy>, &'static str> {
        let address = if target.scheme_str() == Some("https") { &self.https } else { &self.http };
        let Some(address) = address else { return Ok(None) };
        let proxy = self.with_exceptions(address).map_err(|_| "the proxy's address is not valid")?;
        match proxy.protocol() {
            _ if proxy.is_no_proxy(target) => Ok(None),
            ProxyProtocol::Http | ProxyProtocol::Https => Ok(Some(proxy)),
            _ => Err(
                "SOCKS proxies are not supported: set HTTPS_PROXY to an HTTP proxy, or add the host to NO_PROXY",
            ),
        }
    }

    /// Only the builder takes exceptions, so the parsed address is copied into one.
    fn with_exceptions(&self, address: &str) -> Result<Proxy, ureq::Error> {
        let parsed = Proxy::new(address)?;
        let mut builder = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
        if let Some(name) = parsed.username() {
            builder = builder.username(&percent_decode_str(name).decode_utf8_lossy());
        }
        if let Some(password) = parsed.password() {
            builder = builder.password(&percent_decode_str(password).decode_utf8_lossy());
        }
        for host in self.exceptions.split(',').map(str::trim).filter(|host| !host.is_empty()) {
            builder = builder.no_proxy(host);
        }
        builder.build()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scheme_gets_its_own_proxy() {
        let choose = |variables: &[(&str, &str)], target: &str| {
            let variable = |name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
            let proxy = Proxies::from_variables(variable).choose(&target.parse().unwrap());
            proxy.map(|proxy| proxy.map(|proxy| proxy.uri().to_string()))
        };
        let variables = [
            ("all_proxy", "socks5://127.0.0.1:1"),
            ("HTTPS_PROXY", "http://me:p%40ss@127.0.0.1:2"),
            ("no_proxy", "a.invalid, .b.invalid"),
        ];
        assert_eq!(
            choose(&variables, "https://hub.invalid"),
            Ok(Some("http://me:p%40ss@127.0.0.1:2/".into()))
        );
        assert!(choose(&variables, "http://hub.invalid").unwrap_err().contains("SOCKS"));
        assert_eq!(choose(&variables, "http://a.invalid"), Ok(None));
        assert_eq!(choose(&variables, "https://x.b.invalid"), Ok(None));
        assert_eq!(choose(&[], "https://hub.invalid"), Ok(None));
    }
}
