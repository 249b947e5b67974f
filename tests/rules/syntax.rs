//! What files, lists and lines mean, and what is said of those that mean nothing.

use std::path::Path;

use xdpfit::rules::{Action, Policy};

use crate::packets::Packet;

fn with_list(list: &str) -> Result<Vec<String>, String> {
    let policy =
        Policy::parse("[block]\naddress_files = ['list']", Path::new("rules.toml"), &mut |_| Ok(list.into()));
    Ok(policy
        .map_err(|error| error.to_string())?
        .block()
        .addresses()
        .iter()
        .map(ToString::to_string)
        .collect())
}

#[test]
fn lists_load_as_they_are_published() {
    let cases: [(&str, &[&str]); 6] = [
        (
            "; Spamhaus DROP List\n1.10.16.0/20 ; SBL256894\n2a06:e480::/29 ; SBL301771\n",
            &["1.10.16.0/20", "2a06:e480::/29"],
        ),
        (
            "{\"cidr\":\"1.10.16.0/20\",\"sblid\":\"SBL1\"}\n{\"type\":\"metadata\",\"terms\":\"a#b;c\"}\n",
            &["1.10.16.0/20"],
        ),
        ("#\n# firehol_level1\n#\n0.0.0.0/8\n5.188.10.7\n", &["0.0.0.0/8", "5.188.10.7"]),
        (
            "10.0.0.1 - 10.0.0.6\n10.1.0.0-10.1.0.255\n10.2.0.9/255.255.0.0",
            &["10.0.0.1-10.0.0.6", "10.1.0.0/24", "10.2.0.0/16"],
        ),
        (
            "create a hash:net family inet hashsize 1024 comment\nadd a 10.0.0.0/8 comment \"no nomatch\"\n\
             add a 10.128.0.0/9 comment \"x;y\" nomatch\nadd a 10.255.0.0/16 timeout 5\n",
            &["10.0.0.0/9", "10.255.0.0/16"],
        ),
        ("create b hash:ip family inet netmask 24\nadd b 192.0.2.0\n", &["192.0.2.0/24"]),
    ];
    for (list, expected) in cases {
        assert_eq!(with_list(list).unwrap(), expected);
    }
    for (list, message) in [
        ("192.0.2.1\n192.0.2.2 192.0.2.3", "list:2: \"192.0.2.2 192.0.2.3\": this is not an IPv4"),
        ("192.0.2.9-192.0.2.1", "from a lower address"),
        ("create a hash:ip,port family inet", "only a set of type"),
        ("<html>Too many requests", "list:1: "),
    ] {
        assert!(with_list(list).unwrap_err().contains(message), "{list}");
    }
}

#[test]
fn a_fault_is_reported_at_its_place() {
    for (rule, message) in [
        ("ports = 22", "rules:2: this rule has no action"),
        ("action = 'reject'", "rules:3: \"reject\": an action is"),
        ("action = 'drop'\nport = 22", "rules:4: unknown field `port`"),
        ("action = 'drop'\ndefault = 'drop'", "move it to the top"),
        ("action = 'drop'\nports = [\n22,\n'9-1']", "rules:6: \"9-1\": a range goes"),
        ("action = 'drop'\nprotocol = 'icmp'\nports = 22", "rules:5: the rule's protocol has no `ports`"),
        (
            "action = 'drop'\nname = 'a'\n[[rule]]\naction = 'drop'\nname = 'a'",
            "rules:5: \"a\": an earlier rule",
        ),
        (
            "flower = 'protocol ip flower ct_state +trk action drop'",
            "rules:3: column 30: \"ct_state\": this has no meaning",
        ),
        (
            "flower = '''protocol ip flower\n  dst_port 1'''",
            "rules:4: column 3: \"dst_port\": `ip_proto tcp`",
        ),
        ("flower = 'protocol ip flower action mirred'", "\"mirred\": this has no meaning"),
        ("flower = 'protocol ip flower src_ip ::1 action drop'", "not of the rule's protocol"),
        ("flower = 'protocol ip flower vlan_id 1 action drop'", "`protocol 802.1Q`"),
        ("flower = 'flower action drop'\naction = 'pass'", "two actions"),
        ("ethtool = 'flow-type tcp4 dst-port 1 loc 3 action -1'", "column 38: \"loc\": this has no meaning"),
        ("ethtool = 'flow-type tcp4 tclass 1 action -1'", "\"tclass\": this cannot be matched"),
        ("ethtool = 'flow-type tcp4 action'", "a value must follow"),
    ] {
        let error = format!("version = 2\n[[rule]]\n{rule}").parse::<Policy>().unwrap_err().to_string();
        assert!(error.contains(message), "{rule}\n{error}");
    }
}

#[test]
fn an_ethtool_mask_has_the_bits_that_are_ignored() {
    let packet = Packet {
        tags: vec![(0x88a8, 0x600a)],
        tos: 0x12,
        ..Packet::new("10.0.17.1", "192.0.2.255", 17, [0x1234, 80])
    };
    for (line, matches) in [
        ("udp4 src-ip 10.0.0.0 m 0.255.255.255", true),
        ("udp4 src-ip 10.0.0.0 m 255.0.0.0", false),
        ("udp4 src-ip 10.9.9.1 src-ip-mask 0.255.255.0", true),
        ("tcp4", false),
        ("udp6", false),
        ("udp4 dst-port 0120 src-port 0x1200 m 0xff", true),
        ("udp4 dst-port 120", false),
        ("udp4 tos 0x10 m 0x0f vlan 10 m 0xf000 vlan-etype 0x88a8", true),
        ("ether proto 0x88a8", true),
        ("udp4 vlan 10", false),
        ("udp4 vlan-etype 0x8100", false),
        ("ip4 l4proto 17 l4data 0x12340050", true),
        ("ip4 l4data 0x12340051", false),
        ("ether proto 0x0800 src 02:00:00:00:00:00 m 00:00:00:ff:ff:ff dst 02:00:01:00:00:02", true),
        ("udp4 dst-mac 02:00:00:00:00:01", false),
    ] {
        let policy: Policy = format!("[[rule]]\nethtool = 'flow-type {line} action -1'").parse().unwrap();
        assert_eq!(policy.decider()(&packet.frame()).action() == Action::Drop, matches, "{line}");
    }
}

#[test]
fn a_rule_is_hidden_by_one_earlier_rule_or_by_several_together() {
    let cases: [(&[&str], Option<&str>); 10] = [
        (&["source = '10.0.0.0/8'", "source = '10.1.0.0/16'\nports = 22"], Some("by `rule-1`")),
        (
            &["source = '10.0.0.0/9'", "source = '10.128.0.0/9'", "source = '10.0.0.0/8'"],
            Some("by `rule-1`, `rule-2`"),
        ),
        (
            &["protocol = 'tcp'", "protocol = 'udp'\nports = '0-99'", "ports = 22"],
            Some("by `rule-1`, `rule-2`"),
        ),
        (&["source = '0.0.0.0/0'", "ethtool = 'flow-type tcp4'"], Some("by `rule-1`")),
        (&["", "ttl = 1"], Some("by `rule-1`")),
        (&["signature = 'vil'", "signature = 'evil'"], Some("by `rule-1`")),
        (&["ether_type = 'ipv6'\nsource = '10.0.0.1'"], Some("can match no packet")),
        (&["source = '0.0.0.0/0'", "ports = 22"], None),
        (&["ports = '0-65535'", "protocol = 'tcp'"], None),
        (&["flower = 'protocol ip flower'", "source = '10.0.0.1'"], None),
    ];
    for (rules, expected) in cases {
        let policy: Policy =
            String::from_iter(rules.iter().map(|rule| format!("[[rule]]\naction = 'drop'\n{rule}\n")))
                .parse()
                .unwrap();
        let hidden = Vec::from_iter(policy.hidden_rules().iter().map(ToString::to_string));
        assert!(
            hidden.len() == expected.iter().len()
                && hidden.iter().zip(expected).all(|(text, end)| text.ends_with(end)),
            "{rules:?}: {hidden:?}"
        );
    }
}

#[test]
fn changes_are_told_in_the_terms_of_the_file() {
    let [old, new] = [("a", "b", "10.0.0.1"), ("b", "a", "10.0.0.2")].map(|(first, second, address)| {
        let rule = |name| format!("[[rule]]\nname = '{name}'\naction = 'drop'\nttl = 1\n");
        format!("{}{}[[rule]]\naction = 'pass'\nsource = '{address}'", rule(first), rule(second))
            .parse::<Policy>()
            .unwrap()
    });
    let changes = Vec::from_iter(new.changes_since(&old).iter().map(ToString::to_string));
    let moved = ["-", "+"].map(|sign| format!(r#"{sign} rule a: action = "drop", ttl = "1""#));
    assert_eq!(
        changes,
        [&moved[0], &moved[1], "- rule rule-3: source 10.0.0.1", "+ rule rule-3: source 10.0.0.2"]
    );
}
