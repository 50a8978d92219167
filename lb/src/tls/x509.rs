//! The few fields of a certificate that we show or choose by. Nothing here verifies one.
//!
//! webpki keeps these to itself, and refuses the version 1 certificates of quick `openssl` recipes.

const VERSION: u8 = 0xa0;
const EXTENSIONS: u8 = 0xa3;
const DNS_NAME: u8 = 0x82;
const UTC_TIME: u8 = 0x17;
const BMP_STRING: u8 = 0x1e;
const COMMON_NAME_OID: &[u8] = &[85, 4, 3];
const SEQUENCE: u8 = 0x30;
const REJECTED_PURPOSES: u8 = 0xa0;
const ANY_PURPOSE_OID: &[u8] = &[85, 29, 37, 0];
const ALT_NAMES_OID: &[u8] = &[85, 29, 17];

/// The extended key usages of RFC 5280.
pub const SERVER_AUTH_OID: &[u8] = &[43, 6, 1, 5, 5, 7, 3, 1];
pub const CLIENT_AUTH_OID: &[u8] = &[43, 6, 1, 5, 5, 7, 3, 2];

pub struct Certificate<'a> {
    validity: Element<'a>,
    subject: Element<'a>,
    /// The whole SubjectPublicKeyInfo.
    pub public_key: &'a [u8],
    extensions: Option<Element<'a>>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let signed = elements(der).next()?.children().next()?;
        let mut fields = signed.children().skip_while(|field| field.tag == VERSION);
        Some(Self {
            // Skip the serial number, the signature's algorithm and the issuer.
            validity: fields.nth(3)?,
            subject: fields.next()?,
            public_key: fields.next()?.whole,
            extensions: fields.find(|field| field.tag == EXTENSIONS),
        })
    }

    /// Returns notBefore and notAfter, each as `YYYYMMDDHHMMSSZ`.
    pub fn validity(&self) -> Option<[String; 2]> {
        let mut times = self.validity.children().map(|time| {
            let text = String::from_utf8_lossy(time.content);
            match time.tag {
                UTC_TIME if *text < *"50" => format!("20{text}"),
                UTC_TIME => format!("19{text}"),
                _ => text.into_owned(),
            }
        });
        Some([times.next()?, times.next()?])
    }

    /// Returns the subject's first common name, unless it is longer than 256 bytes or is not text.
    pub fn common_name(&self) -> Option<String> {
        let attributes = self.subject.children().flat_map(Element::children);
        let name =
            value_of(COMMON_NAME_OID, attributes).filter(|name| name.content.len() <= 256)?;
        if name.tag != BMP_STRING {
            return String::from_utf8(name.content.to_vec()).ok();
        }
        let units = name.content.as_chunks().0.iter();
        let units = units.map(|&pair| u16::from_be_bytes(pair));
        char::decode_utf16(units).map(Result::ok).collect()
    }

    /// Returns the DNS names in lower case, or the common name if there are none.
    pub fn names(&self) -> Vec<String> {
        let lists = self.extensions.into_iter().flat_map(Element::children);
        let wrapped = value_of(ALT_NAMES_OID, lists.flat_map(Element::children));
        let lists = wrapped.into_iter().flat_map(Element::children);
        let mut names: Vec<String> = lists
            .flat_map(Element::children)
            .filter(|name| name.tag == DNS_NAME)
            .map(|name| String::from_utf8_lossy(name.content).into_owned())
            .collect();
        if names.is_empty() {
            names.extend(self.common_name());
        }
        for name in &mut names {
            name.make_ascii_lowercase();
        }
        names
    }
}

/// The certificate without the trust settings that follow it in OpenSSL's `TRUSTED CERTIFICATE`.
pub fn without_trust_settings(der: &[u8]) -> &[u8] {
    elements(der).next().map_or(der, |found| found.whole)
}

/// Whether OpenSSL's trust settings, if the certificate has any, let it vouch for `purpose`.
pub fn trust_settings_allow(der: &[u8], purpose: &[u8]) -> bool {
    let Some(settings) = elements(der).nth(1) else {
        return true;
    };
    let lists_purpose = |tag| {
        let list = settings.children().find(|list| list.tag == tag)?;
        let mut purposes = list.children();
        Some(purposes.any(|oid| [purpose, ANY_PURPOSE_OID].contains(&oid.content)))
    };
    lists_purpose(REJECTED_PURPOSES) != Some(true) && lists_purpose(SEQUENCE) != Some(false)
}

#[derive(Clone, Copy)]
struct Element<'a> {
    tag: u8,
    content: &'a [u8],
    whole: &'a [u8],
}

impl<'a> Element<'a> {
    fn children(self) -> impl Iterator<Item = Element<'a>> {
        elements(self.content)
    }
}

/// The last field of the first entry that begins with `oid`.
fn value_of<'a>(oid: &[u8], mut entries: impl Iterator<Item = Element<'a>>) -> Option<Element<'a>> {
    let has_oid = |entry: &Element<'_>| entry.children().next().is_some_and(|id| id.content == oid);
    entries.find(has_oid)?.children().last()
}

/// Iterates over DER elements, up to the first that is malformed.
fn elements(mut der: &[u8]) -> impl Iterator<Item = Element<'_>> {
    std::iter::from_fn(move || {
        let (&[tag, first], mut rest) = der.split_first_chunk()?;
        let len = match first {
            ..=0x7f => first.into(),
            0x81..=0x83 => rest
                .split_off(..usize::from(first & 3))?
                .iter()
                .fold(0, |len, &byte| len << 8 | usize::from(byte)),
            _ => return None,
        };
        let content = rest.split_off(..len)?;
        let whole = der.split_off(..der.len() - rest.len())?;
        Some(Element {
            tag,
            content,
            whole,
        })
    })
}
