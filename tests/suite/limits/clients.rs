//! Limits on what a client may send before its payload, and on how often it may loop back to
//! Ringway.

use ringway_tests::header::{v2, with_tlv};
use ringway_tests::*;

#[apply(both_engines)]
fn a_proxy_header_may_have_107_bytes_or_16_kib(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]).listener("accept_proxy_from = '127.0.0.1'"));
    let text = |len: usize| format!("{:<1$}\r\n", "PROXY UNKNOWN", len - 2).into_bytes();
    let bare = v2(addr("192.0.2.1:1"), FRONT);
    let binary = |len: usize| with_tlv(&bare, 0xE0, &vec![0; len - bare.len() - 3]);
    for header in [text(107), binary(16 * KIB)] {
        let client = Conn::open(FRONT);
        client.send(header);
        client.ping();
    }
    for header in [&text(108)[..], &binary(16 * KIB + 1)[..16]] {
        let client = Conn::open(FRONT);
        client.send(header);
        client.expect_reset();
    }
    ringway.expect_errors("proxy_too_long", 2);
}

#[apply(both_engines)]
fn a_hello_may_have_32_kib_in_records_of_16(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]).listener("sni = { 'a.test' = 'main' }"));
    let longest = padded_hello(32 * KIB, 16 * KIB);
    let client = Conn::open(FRONT);
    client.send(&longest);
    backend.accept().expect(&longest);
    for start in [
        &padded_hello(32 * KIB + 1, 100)[..105],
        &padded_hello(32 * KIB, 16 * KIB + 1)[..5],
    ] {
        let client = Conn::open(FRONT);
        client.send(start);
        client.expect_reset();
    }
    ringway.expect_errors("tls_too_long", 2);
}

#[apply(both_engines)]
fn a_client_may_pass_through_8_listeners(lab: &Lab) {
    let backend = Server::echo();
    let mut chain = vec![backend.addr];
    chain.extend((0..9).map(|_| unused()));
    let link = |n: usize| {
        Service::tcp([chain[n - 1]])
            .named(&n.to_string())
            .on(chain[n])
    };
    let ringway = lab.start(String::from_iter((1..=9).map(|n| link(n).to_string())));
    Conn::open(chain[8]).ping();
    Conn::expect_turned_away(None, chain[9]);
    ringway.expect_errors("loop", 1);
}

/// A ClientHello whose body has `len` bytes, nearly all of them padding.
fn padded_hello(len: usize, record_len: usize) -> Vec<u8> {
    let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let fixed = [&[3; 34][..], &[0], &vector(&[0x13, 1]), &[1, 0]].concat();
    let padding = [&[0, 21][..], &vector(&vec![0; len - fixed.len() - 6])].concat();
    let message = [&[1, 0][..], &vector(&[fixed, vector(&padding)].concat())].concat();
    let record = |part| [&[22, 3, 1][..], &vector(part)].concat();
    message.chunks(record_len).flat_map(record).collect()
}
