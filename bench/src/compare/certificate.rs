//! The certificate that the proxies terminate TLS with.

use std::path::PathBuf;

use anyhow::Result;

use super::proxy::Setup;
use crate::tls::pem;

impl Setup<'_> {
    /// The file of key and certificate, if TLS is to be terminated.
    pub(super) fn certificate(&self) -> Result<Option<PathBuf>> {
        self.tls
            .then(|| self.write("certificate.pem", pem()?))
            .transpose()
    }
}
