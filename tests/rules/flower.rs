//! Lines of `tc flower` against tc and the kernel's own classifier, in nfp-ref's machine.

use fastrand::Rng;
use xdpfit::rules::{Action, Policy};
use xdpfit_testkit::{nfp_ref, root, skip};

use crate::packets::Packet;

const LINES: &str = "\
protocol all flower
protocol ip flower
protocol arp flower
protocol 0x86dd flower ip_proto udp
protocol ip flower ip_proto 2f
protocol ip flower ip_proto 11 src_port 22
protocol ip flower src_ip 10/8 dst_ip 10.0.0.128/25
protocol ipv6 flower dst_ip 2001:db8::/33 ip_proto tcp dst_port 80
protocol ip flower ip_proto sctp dst_port 80-256
protocol ip flower ip_proto tcp tcp_flags 2/12
protocol ipv6 flower ip_proto tcp tcp_flags 0x108
protocol ip flower ip_proto icmp type 8 code 18
protocol ipv6 flower ip_proto icmpv6 type 2/3
protocol ip flower ip_tos 18
protocol ipv6 flower ip_tos 0x10/10
protocol ip flower ip_ttl ff
protocol ipv6 flower ip_ttl 2/0x0a
protocol ip flower ip_flags frag ip_proto udp
protocol ip flower ip_flags nofrag
protocol ipv6 flower ip_flags frag/nofirstfrag ip_proto tcp
protocol ip flower ip_flags firstfrag
flower src_mac 02:00:00:00:00:01
flower dst_mac 02:00:00:00:00:00/24
protocol ipv6 flower dst_mac 01:00:00:00:00:01/01:00:00:00:00:01
protocol 802.1Q flower
protocol 802.1Q flower vlan_id 10
protocol 802.1ad flower vlan_prio 3
protocol 802.1Q flower vlan_ethtype ipv4 ip_proto udp
protocol 802.1Q flower vlan_ethtype arp
protocol 802.1Q flower vlan_ethtype 802.1Q cvlan_id 10
protocol 802.1ad flower vlan_ethtype 802.1Q cvlan_prio 0 cvlan_ethtype ipv6";

#[test]
fn each_line_matches_the_packets_that_the_kernel_matches() {
    if skip::without_nfp_ref() {
        return;
    }
    // The kernel reads no transport header in a first fragment. The filter does, or fragmenting would get around it.
    let random = &mut Rng::with_seed(9);
    let packets = (0..3000).map(|_| Packet::random(random));
    let frames = Vec::from_iter(
        packets
            .filter(|packet| packet.fragment != Some(false) || packet.protocol == 47)
            .map(|packet| packet.frame()),
    );
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(folder.path().join("lines"), format!("{LINES}\n")).unwrap();
    std::fs::write(
        folder.path().join("frames"),
        String::from_iter(frames.iter().map(|frame| hex::encode(frame) + "\n")),
    )
    .unwrap();

    let script = root().join("tests/rules/flower.sh");
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| std::env::home_dir().unwrap().join(".cache"), Into::into);
    let cache = cache.join("nfp-ref");
    let run = nfp_ref::shell(&format!(
        "sh '{}' '{}' '{}'",
        script.display(),
        folder.path().display(),
        cache.display()
    ));
    let counts = String::from_utf8_lossy(&run.stdout);
    assert_eq!(
        counts.lines().count(),
        LINES.lines().count(),
        "{counts}{}",
        String::from_utf8_lossy(&run.stderr)
    );

    let ours = LINES.lines().map(|line| {
        let policy: Policy = format!("[[rule]]\nflower = '{line} action drop'").parse().unwrap();
        let decide = policy.decider();
        (line, frames.iter().filter(|frame| decide(frame).action() == Action::Drop).count())
    });
    let wrong = Vec::from_iter(
        ours.zip(counts.lines()).filter(|&((_, ours), kernel)| ours == 0 || ours.to_string() != kernel),
    );
    assert!(wrong.is_empty(), "{wrong:#?}");
}
