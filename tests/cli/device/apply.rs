use xdpfit_loader::Lab;

use super::bed::{Bed, FRIEND, OPEN_PORT, RULES, address_list};
use crate::support::Scratch;

const LIST_ONLY: &str = "[block]\naddress_files = ['blocklist.txt']";

fn pending(bed: &Bed) -> (u64, u64) {
    let report = bed.xdpfit("apply rules.toml --dry-run --format json").json();
    (report["added"].as_u64().unwrap(), report["removed"].as_u64().unwrap())
}

#[test]
fn only_the_difference_is_sent_and_a_dry_run_prints_it() {
    let Some(bed) = Bed::with_filter("") else { return };
    assert_eq!(pending(&bed), (0, 0));
    let edited = RULES.replace("tcp/23", "tcp/22").replace("192.0.2.7", "192.0.2.8");
    bed.folder.file("rules.toml", edited.replace(r#"signature = "${jndi:""#, "signature_hex = '00 FF 41'"));
    let difference = r#"- signature "${jndi:"
+ signature "\x00\xffA"
- port tcp/23
+ port tcp/22
- address 192.0.2.7
+ address 192.0.2.8
server0: 3 to add, 3 to remove; nothing was changed
"#;
    assert_eq!(bed.xdpfit("apply rules.toml --dry-run").succeeds(), difference);
    assert!(bed.blocks_stranger());

    let summary = "server0: 3 added, 3 removed; blocking 5 addresses, 2 ports and a signature\n";
    assert_eq!(bed.xdpfit("apply rules.toml").succeeds(), summary);
    let delivers = |payload: &[u8]| bed.delivers(Lab::ipv4, FRIEND, OPEN_PORT, payload);
    assert!(!bed.blocks_stranger() && delivers(b"${jndi:") && !delivers(b"..\0\xffA"));

    bed.folder.file("rules.toml", "[block]");
    assert!(bed.xdpfit("apply rules.toml").succeeds().contains("0 added, 8 removed"));
    assert!(delivers(b"..\0\xffA"));
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let Some(bed) = Bed::with_filter("") else { return };
    let rules = RULES.replace("udp/1900", " UDP / 1900").replace("2001:db8::7", "2001:0DB8:0::7/128");
    bed.folder.file("rules.toml", format!("\u{feff}{}", rules.replace('\n', "\r\n")));
    for line_end in ["\r\n", "\r"] {
        let lines = [
            "\u{feff}; a comment",
            "\t198.51.100.1 ",
            "",
            "198.51.100.1",
            "::ffff:198.51.100.2#x",
            "2001:DB8:BAD::1",
        ];
        bed.folder.file("blocklist.txt", lines.join(line_end));
        assert_eq!(pending(&bed), (0, 0));
    }
}

/// The file is checked before the interface is even looked up, so this needs no privileges.
#[test]
fn a_bad_file_is_refused_at_its_line() {
    let folder = Scratch::new();
    folder.file("blocklist.txt", "192.0.2.1\n# fine\n192.0.2.256\n");
    folder.file("long.txt", "::1\n".repeat(1_000_001));
    for (entry, message) in [
        (
            "addresses = [\n'192.0.2.1',\n'nonsense']",
            "rules.toml:4: \"nonsense\": this is not an IPv4 or IPv6 address",
        ),
        (
            "addresses = [ # \"a\",\n'192.0.2.1',\n\"oops\",\n'192.0.2.2']",
            "rules.toml:4: \"oops\": this is not",
        ),
        ("addresses = [\n'192.0.2.1',\n\"192.0.2.\\u0032\",\n'x',]", "rules.toml:5: \"x\": this is not"),
        ("addresses = [\n'192.0.2.1',\n'192.0.2.2',,\n]", "rules.toml:4: "),
        ("addresses = [\n'192.0.2.1',\n'192.0.2.2'\n'192.0.2.3',]", "rules.toml:5: "),
        ("addresses = [\n'192.0.2.1',\n'192.0.2.2',\n]\nports = [2.3]", "rules.toml:6: invalid type"),
        ("addresses = ['10.0.0.0/33']", "rules.toml:2: \"10.0.0.0/33\": a prefix has a length"),
        ("\nadresses = []", "rules.toml:3: unknown field `adresses`"),
        ("ports = ['tcp/65536']", "rules.toml:2: \"tcp/65536\": a port is written as"),
        ("ports = [23]", "rules.toml:2: \"23\": a port is written as"),
        ("ports = ['tcp/1'\n\n'tcp/2']", "rules.toml:4: "),
        (
            "signature = 'seventeen of them'",
            "rules.toml:2: \"seventeen of them\": a signature has 1 to 16 bytes",
        ),
        ("signature = 'a'\nsignature_hex = '62'", "rules.toml:3: \"62\": the filter holds one signature"),
        ("signature_hex = 'abc'", "rules.toml:2: \"abc\": write each byte as two"),
        ("address_files = ['blocklist.txt']", "blocklist.txt:3: \"192.0.2.256\""),
        ("address_files = ['missing.txt']", "rules.toml:2: cannot read missing.txt"),
        ("address_files = ['long.txt']", "long.txt:1000001: \"::1\": this is one more than the limit"),
    ] {
        folder.file("rules.toml", format!("[block]\n{entry}\n"));
        folder.xdpfit("apply rules.toml --iface absent0").says(2, &[message]);
    }
    folder.file("rules.toml", "");
    folder.xdpfit("apply rules.toml --iface absent0").says(2, &["rules.toml:1: there is no [block] table"]);
    folder.file("rules.toml", "version = 3");
    folder
        .xdpfit("apply rules.toml --iface absent0")
        .says(2, &["rules.toml:1: this xdpfit reads only versions 1 and 2"]);
}

#[test]
fn a_list_may_have_any_comments_and_be_joined_from_several() {
    let Some(bed) = Bed::with_filter("") else { return };
    let parts: [&[u8]; 3] = [b"# caf\xe9\n198.51.100.1\n", b"198.51.100.2 ; no line end", b"2001:db8:bad::1"];
    bed.folder.file("blocklist.txt", parts.join("\u{feff}".as_bytes()));
    assert_eq!(pending(&bed), (0, 0));
}

#[test]
fn a_blank_list_is_refused_only_where_it_would_lift_rules() {
    let Some(bed) = Bed::with_filter("") else { return };
    let before = bed.listing();
    for blank in ["", "\u{feff} \r\n\n"] {
        bed.folder.file("blocklist.txt", blank);
        for command in ["apply rules.toml", "apply rules.toml --dry-run", "load --rules rules.toml"] {
            bed.xdpfit(command).says(2, &["blocklist.txt is blank", "--allow-empty"]);
        }
    }
    assert_eq!(bed.listing(), before);
    bed.folder.file("blocklist.txt", "# nobody today");
    assert_eq!(pending(&bed), (0, 3));

    bed.folder.file("blocklist.txt", "");
    assert!(bed.xdpfit("apply rules.toml --allow-empty").succeeds().contains("3 removed"));
    // It has nothing more to lose, whatever else goes.
    bed.folder.file("rules.toml", RULES.replace(r#""192.0.2.7", "#, ""));
    assert!(bed.xdpfit("apply rules.toml").succeeds().contains("1 removed"));
}

#[test]
fn one_long_list_replaces_another_while_a_lasting_rule_holds() {
    let Some(bed) = Bed::with_filter("") else { return };
    bed.folder.file("rules.toml", LIST_ONLY);
    for first in [0, 30_000] {
        bed.folder.file("blocklist.txt", address_list(first, 30_000) + "192.0.2.7");
        std::thread::scope(|scope| {
            let apply = scope.spawn(|| bed.xdpfit("apply rules.toml").succeeds());
            while !apply.is_finished() {
                assert!(bed.blocks_stranger());
            }
        });
    }
    assert_eq!(pending(&bed), (0, 0));
}
