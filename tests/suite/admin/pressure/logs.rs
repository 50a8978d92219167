//! Access logs that are full, blocked, or not files.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;

use ringway_tests::*;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, prlimit};

fn logging_to(path: &str, backend: &Server) -> String {
    let service = Service::tcp([backend]).listener("accept_proxy_from = ['127.0.0.1/32']");
    format!("access_log = '{path}'\nlog_format = 'json'\n{service}")
}

/// Makes a connection whose log line has a little over twice `tlv_len` bytes.
fn visit(tlv_len: usize) {
    let claim = header::v2(addr("192.0.2.1:1"), addr("192.0.2.2:2"));
    let client = Conn::open(FRONT);
    client.send(header::with_tlv(&claim, 0xE0, noise(0, tlv_len)));
    client.ping();
}

#[track_caller]
fn count_whole_lines(text: &str) -> usize {
    assert!(text.ends_with('\n'), "it ends with a part of a line");
    for line in text.lines() {
        serde_json::from_str::<Value>(line).expect(line);
    }
    text.lines().count()
}

#[apply(one_engine)]
fn logging_moves_on_from_a_fifo_whose_reader_hangs(lab: &Lab) {
    let backend = Server::echo();
    lab.run("mkfifo", "fifo").success();
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut reader = File::from(rustix::fs::open(lab.path("fifo"), flags, Mode::empty()).unwrap());
    let ringway = lab.start(logging_to("fifo", &backend));
    for _ in 0..40 {
        visit(5000);
    }
    // Each reload reopens the same FIFO.
    for _ in 0..10 {
        ringway.admin("reload").success();
    }
    ringway.reload(logging_to("access.log", &backend));
    visit(1);
    eventually("a line arrives", || !lab.read("access.log").is_empty());

    let mut piped = String::new();
    eventually("the FIFO is closed", || {
        reader.read_to_string(&mut piped).is_ok()
    });
    let rest = 41 - count_whole_lines(&piped);
    eventually_eq(
        "the lines",
        || lab.read("access.log").matches('\n').count(),
        rest,
    );
    assert_eq!(count_whole_lines(&lab.read("access.log")), rest);
}

#[apply(one_engine)]
fn logging_moves_on_from_a_write_that_never_returns(lab: &Lab) {
    let backend = Server::echo();
    // A line is longer than this pipe, so the write blocks in its middle.
    let (reader, stdout) = std::io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&stdout, 4096).unwrap();
    let ringway = lab
        .launch(logging_to("stdout", &backend))
        .stdout(stdout)
        .start();
    visit(5000);
    eventually("the write has begun", || {
        rustix::io::ioctl_fionread(&reader).unwrap() > 0
    });
    ringway.reload(logging_to("access.log", &backend));
    visit(1);
    eventually("a line arrives", || lab.read("access.log").ends_with('\n'));
}

#[apply(one_engine)]
fn a_full_file_keeps_no_part_of_a_line_and_logging_resumes(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(logging_to("access.log", &backend));
    let limit_files_to = |current| {
        let maximum = None;
        prlimit(
            Some(ringway.threads()[0].0),
            Resource::Fsize,
            Rlimit { current, maximum },
        )
        .unwrap();
    };
    limit_files_to(Some(25_000));
    for _ in 0..3 {
        visit(5000);
    }
    ringway.expect_metric("ringway_access_log_lines_dropped_total", 1);
    assert_eq!(count_whole_lines(&lab.read("access.log")), 2);
    limit_files_to(None);
    visit(1);
    eventually_eq(
        "the lines",
        || lab.read("access.log").matches('\n').count(),
        3,
    );
    assert_eq!(count_whole_lines(&lab.read("access.log")), 3);
}

#[apply(one_engine)]
fn the_path_of_a_descriptor_may_lead_to_a_socket(lab: &Lab) {
    let backend = Server::echo();
    symlink("/dev/stdout", lab.path("link")).unwrap();
    let (journal, stdout) = UnixStream::pair().unwrap();
    journal.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut lines = BufReader::new(journal).lines();
    let launch = lab.launch(logging_to("/dev/stdout", &backend));
    let ringway = launch.stdout(OwnedFd::from(stdout)).start();
    for path in ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link"] {
        ringway.reload(logging_to(path, &backend));
        visit(1);
        assert!(lines.next().unwrap().unwrap().contains("192.0.2.1:1"));
    }
    ringway.reload(logging_to("/dev/stderr", &backend));
    visit(1);
    ringway.expect_log(&["192.0.2.1:1"]);
    // This descriptor is one of Ringway's own.
    let refusal = ringway.try_reload(logging_to("/dev/fd/5", &backend));
    refusal.failure(2, &["not started with a descriptor 5"]);
}
