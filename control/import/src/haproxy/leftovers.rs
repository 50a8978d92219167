//! Judges the directives that went into no key.

use crate::directive::Directive;
use crate::report::Class::{Approximated, LeftOut, LeftOutHarmlessly, NotNeeded};
use crate::report::{Reasons, reason_for};

const SECTIONS: &Reasons = &[
    (
        "resolvers",
        Approximated,
        "names are looked up as /etc/resolv.conf says",
    ),
    (
        "peers",
        Approximated,
        "sticky clients and counts outlive a reload, and are not shared with other hosts",
    ),
    (
        "userlist, cache, http-errors, fcgi-app",
        NotNeeded,
        "it is for HTTP",
    ),
    (
        "mailers, ring, traces, log-profile",
        LeftOutHarmlessly,
        "Ringway has its own logs, metrics and alerts",
    ),
];

const GLOBAL: &Reasons = &[
    (
        "daemon, master-worker, pidfile, user, group, uid, gid, chroot, ulimit-n, setcap, \
         set-dumpable, strict-limits, insecure-*, mworker-max-reloads, quiet, debug, resetenv, \
         unsetenv, unix-bind, zero-warning, harden.*",
        NotNeeded,
        "the service manager sets up the process",
    ),
    (
        "stats *",
        NotNeeded,
        "Ringway's commands use `admin_socket`",
    ),
    (
        "tune.*, nbthread, nbproc, thread-group*, cpu-*, numa-cpu-mapping, spread-checks, \
         max-spread-checks, maxpipes, maxcomp*, maxzlibmem, noepoll, nopoll, nokqueue, noevports, \
         nosplice, nogetaddrinfo, noreuseport, busy-polling, fd-hard-limit, close-spread-time, \
         ssl-engine, ssl-mode-async, ssl-provider*, ssl-dh-param-file, profiling.*",
        NotNeeded,
        "it is tuning",
    ),
    (
        "description, node, localpeer, log-tag, log-send-hostname, anonkey, cluster-secret",
        NotNeeded,
        "it is a label",
    ),
    (
        "server-state-*",
        NotNeeded,
        "drains and weights are kept in `state_file`",
    ),
    (
        "ssl-default-bind-curves, ssl-default-server-curves",
        Approximated,
        "Ringway makes its own choice",
    ),
    (
        "ca-base, crt-base, ssl-default-*, ssl-server-verify, ssl-load-extra-*, external-check*, \
         expose-*, h1-*, h2-*, httpclient.*, set-var*, lua-prepend-path",
        NotNeeded,
        "nothing that is imported depends on it",
    ),
    (
        "maxconnrate, maxsessrate, maxsslrate, maxsslconn",
        LeftOut,
        "the process has no such limit; a listener has `rate_limit` and `max_connections`",
    ),
];

const PROXY: &Reasons = &[
    (
        "stats *, monitor*, option socket-stats, option contstats",
        NotNeeded,
        "the status page and the metrics are at `metrics_bind_address`",
    ),
    (
        "option tcplog, option dontlognull, option dontlog-normal, option log*, log, no, \
         log-format*, log-tag, log-steps, error-log-format, unique-id-*, declare",
        NotNeeded,
        "Ringway's logs have their own format",
    ),
    (
        "option tcpka, option clitcpka, option srvtcpka",
        NotNeeded,
        "TCP keepalive is on by default",
    ),
    (
        "clitcpka-*, srvtcpka-*",
        Approximated,
        "keepalive probes start after 60 s, or as `keepalive` says",
    ),
    (
        "option splice-*, option tcp-smart-*, option nolinger, backlog, bind-process, fullconn, \
         hash-balance-factor, id, guid, description, load-server-state-from-file, \
         server-state-file-name, option idle-close-on-response, option abortonclose, grace",
        NotNeeded,
        "it is tuning or a label",
    ),
    (
        "option independent-streams",
        Approximated,
        "traffic in either direction keeps a connection from timing out",
    ),
    (
        "option httpchk, option tcp-check, option mysql-check, option pgsql-check, \
         option redis-check, option smtpchk, option ldap-check, option ssl-hello-chk, \
         option external-check, external-check *, tcp-check *, http-check *, timeout check",
        NotNeeded,
        "no imported probe uses it",
    ),
    (
        "option http*, option forward*, option originalto, option accept-*, option checkcache, \
         option prefer-last-server, option forceclose, option h1-*, option disable-h2-upgrade, \
         timeout http-*, timeout tarpit, http-*, errorfile*, errorloc*, cookie, compression, \
         capture, redirect, retry-on, dynamic-cookie-key, max-keep-alive-queue, req*, rsp*, filter",
        NotNeeded,
        "it has no effect in TCP mode",
    ),
    (
        "email-alert",
        LeftOutHarmlessly,
        "Ringway sends no mail; alert on its metrics",
    ),
    (
        "acl, stick-table, balance, hash-type, retries, option redispatch, option allbackups, \
         default-server, default_backend, maxconn, source, rate-limit, timeout client*, \
         timeout server*, timeout connect, timeout queue, timeout tunnel, \
         tcp-request inspect-delay, tcp-response inspect-delay",
        NotNeeded,
        "nothing that is imported depends on it",
    ),
    (
        "tcp-request *, use_backend, use-server, stick *",
        LeftOut,
        "its listener is commented out, or never runs this rule",
    ),
];

/// Notes what becomes of `directive`, which is `section` or stands in it.
pub(super) fn judge(section: &Directive, directive: &Directive) {
    let reasons = match &*section.name {
        _ if directive.block.is_some() => SECTIONS,
        "global" => GLOBAL,
        _ => PROXY,
    };
    if directive.name.starts_with("option ") && directive.arg(0) == "off" {
        return directive.not_needed("it turns an option off");
    }
    if directive.name.starts_with("server") && section.name == "listen" {
        return directive.not_needed("its section sends every client to another backend");
    }
    let unknown = (LeftOut, "it has no counterpart here");
    let (class, reason) = reason_for(&directive.name, reasons).unwrap_or(unknown);
    directive.note(class, reason);
}
