//! A test's own pair of namespaces and folder, and ways to run commands and send packets in them.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use xdpfit_loader::{Lab, Namespace};
use xdpfit_testkit::skip;

use crate::support::{BINARY, Finished, Scratch};

/// A bound on waiting for what must happen. It measures nothing.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) const FRIEND: u8 = Lab::CLIENT_HOSTS[0];
pub(crate) const STRANGER: u8 = Lab::CLIENT_HOSTS[1];
pub(crate) const OPEN_PORT: u16 = 5000;

pub(crate) const RULES: &str = include_str!("fixtures/rules-v1.toml");

impl Scratch {
    /// Writes as most editors do.
    pub(crate) fn save_by_rename(&self, name: &str, contents: &str) {
        self.file("unsaved", contents);
        fs::rename(self.path("unsaved"), self.path(name)).unwrap();
    }

    /// A shell command, in which `$XDPFIT` is the binary and `$ROOT` the repository.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-ec", line])
            .env("XDPFIT", BINARY)
            .env("ROOT", xdpfit_testkit::root())
            .current_dir(self.folder());
        command
    }

    pub(crate) fn xdpfit(&self, arguments: &str) -> Finished {
        Finished::of(&mut self.command(&format!("exec \"$XDPFIT\" {arguments}")))
    }
}

impl Finished {
    #[track_caller]
    pub(crate) fn succeeds(self) -> String {
        self.with_status(0).stdout
    }

    /// Checks the status, and that standard error has each phrase.
    #[track_caller]
    pub(crate) fn says(mut self, status: i32, phrases: &[&str]) {
        for phrase in phrases {
            self = self.fails(status, phrase);
        }
    }
}

pub(crate) struct Bed {
    pub(crate) lab: Lab,
    pub(crate) folder: Scratch,
    /// Kept open: a closed socket can live on for a moment in a child of another test, and block its port.
    receivers: Mutex<HashMap<(IpAddr, u16), UdpSocket>>,
}

impl Bed {
    /// `None` if the test must be skipped.
    pub(crate) fn new() -> Option<Self> {
        if skip::without_root() || skip::without_tool("ip") {
            return None;
        }
        Some(Self { lab: Lab::new().unwrap(), folder: Scratch::new(), receivers: Mutex::default() })
    }

    /// With the filter loaded and [`RULES`] in force, from `rules.toml`.
    pub(crate) fn with_filter(load_options: &str) -> Option<Self> {
        let bed = Self::new()?;
        bed.folder.file("rules.toml", RULES);
        bed.folder.file("blocklist.txt", include_str!("fixtures/blocklist.txt"));
        bed.xdpfit(&format!("load {load_options} --rules rules.toml")).succeeds();
        Some(bed)
    }

    /// Runs xdpfit on the server's interface.
    pub(crate) fn xdpfit(&self, arguments: &str) -> Finished {
        self.lab.server.enter(|| self.folder.xdpfit(&format!("{arguments} --iface server0"))).unwrap()
    }

    /// Runs a script on the server. It has its own mounts, since iproute2 and bpftool mount a BPF filesystem.
    pub(crate) fn shell(&self, script: &str) -> Finished {
        let mut command = self.folder.command(r#"exec unshare --mount sh -ec "$SCRIPT""#);
        self.lab.server.enter(|| Finished::of(command.env("SCRIPT", script))).unwrap()
    }

    /// Starts xdpfit on the server's interface.
    pub(crate) fn start(&self, arguments: &str) -> Background {
        let mut command = self.folder.command(&format!("exec \"$XDPFIT\" {arguments} --iface server0 2>&1"));
        let mut child = self.lab.server.enter(|| command.stdout(Stdio::piped()).spawn()).unwrap().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Background { child, lines }
    }

    /// What `apply --list` prints.
    pub(crate) fn listing(&self) -> String {
        self.xdpfit("apply --list").succeeds()
    }

    /// The packets and bytes of the rule with this name.
    pub(crate) fn rule_count(&self, name: &str) -> [u64; 2] {
        let stats = self.xdpfit("stats --format json").json();
        let rule = stats["rules"].as_array().unwrap().iter().find(|rule| rule["name"] == name).unwrap();
        ["packets", "bytes"].map(|unit| rule[unit].as_u64().unwrap())
    }

    /// The one attached program.
    pub(crate) fn program(&self) -> Value {
        let mut status = self.xdpfit("status --format json").json();
        assert!(status["programs"][1].is_null(), "{status}");
        status["programs"].get_mut(0).map(Value::take).unwrap_or_default()
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.xdpfit("stats --format json").json()["counters"][name].as_u64().unwrap()
    }

    /// Whether a UDP datagram from a host of the client reaches the server.
    pub(crate) fn delivers(&self, address_of: fn(u8) -> IpAddr, from: u8, port: u16, payload: &[u8]) -> bool {
        let server = address_of(Lab::SERVER_HOST);
        let bind =
            |namespace: &Namespace, address| namespace.enter(|| UdpSocket::bind(address)).unwrap().unwrap();
        let mut receivers = self.receivers.lock().unwrap();
        let receiver =
            receivers.entry((server, port)).or_insert_with(|| bind(&self.lab.server, (server, port)));
        let sender = bind(&self.lab.client, (address_of(from), 0));
        let (marker_receiver, marker_sender) =
            (bind(&self.lab.server, (server, 0)), bind(&self.lab.client, (address_of(FRIEND), 0)));
        marker_receiver.set_read_timeout(Some(PATIENCE)).unwrap();
        let pass_marker = || {
            marker_sender.send_to(b"marker", marker_receiver.local_addr().unwrap()).unwrap();
            marker_receiver.recv(&mut [0; 8]).expect("an allowed packet must arrive");
        };
        // The first marker resolves the neighbours. The second follows the datagram, so no timeout decides its fate.
        pass_marker();
        sender.send_to(payload, (server, port)).unwrap();
        pass_marker();
        receiver.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        let mut arrived = [0; 2048];
        receiver.recv(&mut arrived).inspect(|&length| assert_eq!(&arrived[..length], payload)).is_ok()
    }

    pub(crate) fn blocks_stranger(&self) -> bool {
        !self.delivers(Lab::ipv4, STRANGER, OPEN_PORT, b"hello")
    }
}

/// A command that is still running, with both of its outputs.
pub(crate) struct Background {
    child: Child,
    lines: Receiver<String>,
}

impl Background {
    /// Waits for the next line that has `phrase`.
    #[track_caller]
    pub(crate) fn expect(&self, phrase: &str) -> String {
        let mut skipped = Vec::new();
        loop {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) if line.contains(phrase) => return line,
                Ok(line) => skipped.push(line),
                Err(_) => panic!("no line has {phrase:?} among {skipped:#?}"),
            }
        }
    }

    pub(crate) fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Interrupts it as Ctrl-C would, and returns its status.
    pub(crate) fn interrupt(mut self) -> Option<i32> {
        self.signal("INT");
        self.child.wait().unwrap().code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A list of `count` addresses, from the `first` of 10.0.0.0/8 on.
pub(crate) fn address_list(first: u32, count: u32) -> String {
    (first..first + count)
        .map(|number| format!("{}\n", std::net::Ipv4Addr::from(10 << 24 | number)))
        .collect()
}
