//! Devices that someone removes are made again.

use super::*;

#[apply(one_engine)]
fn a_deleted_or_renamed_tun_device_is_made_again(lab: &Lab) {
    let host = lab.host();
    let site = Site::new(lab, 2);
    for fast_path in [true, false] {
        let launch = lab.launch(site.config(site.on_link(), "", ""));
        let mut ringway = launch.args(&format!("--fast-path={fast_path}")).start();
        let has_route = || {
            host.ip("route")
                .contains(&format!("{} dev rwt-default", FRONTS[0]))
        };
        host.ip("link del rwt-default");
        let first = site.on_link().next().unwrap();
        ringway.admin(&format!("drain web {first}")).success();
        assert!(has_route());
        assert!((0..20).all(|n| site.open(n % 2).1 == 1));

        ringway.while_stopped(|| {
            host.ip("link set rwt-default down");
            host.ip("link set rwt-default name renamed");
        });
        eventually("the route is back", has_route);
        assert_eq!(site.open(0).1, 1);
        assert!(!host_state(host).contains("renamed"));
        ringway.signal(Signal::TERM);
        ringway.finish().success();
    }
}

#[apply(one_engine)]
fn a_deleted_tunnel_is_made_again_with_its_filter(lab: &Lab) {
    let host = lab.host();
    let site = Site::new(lab, 1);
    let _ringway = lab.start(site.config(site.through_tunnels(), "", "encapsulation = 'vxlan'"));
    let filter = || host.nft("list table netdev ringway-default-direct");
    let before = filter();
    host.ip("link del rw4-default");
    eventually("it is back", || host_state(host).contains("\nrw4-default"));
    eventually_eq("its filter", filter, before);
    assert_eq!(site.open(0).1, 0);
}
