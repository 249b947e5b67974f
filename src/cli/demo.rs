//! `xdpfit demo`: the filter at work between two private network namespaces.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use xdpfit_loader::filter::{self, ApplyRequest};
use xdpfit_loader::{Build, BuiltIn, Interface, Lab, Mode};

use crate::cli::common::output::stdout;
use crate::cli::common::status::{Failure, Status};
use crate::cli::{device, stats};
use crate::rules::Policy;

const FRIEND: u8 = Lab::CLIENT_HOSTS[0];
const STRANGER: u8 = Lab::CLIENT_HOSTS[1];
const OPEN_PORT: u16 = 5000;
const BLOCKED_PORT: u16 = 1900;
const WEB_PORT: u16 = 80;
const SIGNATURE: &str = "${jndi:";

/// How long to wait for a packet that should arrive, which may need its neighbour looked up twice.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(3);
/// How long to wait for one that should not. By then the neighbours are known.
const DROP_PATIENCE: Duration = Duration::from_millis(150);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo xdpfit demo")]
pub(crate) struct Args {
    /// Where the filter runs
    #[arg(long, default_value = "native", value_parser = device::mode_parser())]
    mode: Mode,
}

/// A UDP datagram from the client to the server.
struct Probe {
    address_of: fn(u8) -> IpAddr,
    from: u8,
    port: u16,
    payload: &'static str,
    is_allowed: bool,
}

const PROBES: [Probe; 6] = {
    let allowed =
        Probe { address_of: Lab::ipv4, from: FRIEND, port: OPEN_PORT, payload: "hello", is_allowed: true };
    let blocked = Probe { is_allowed: false, ..allowed };
    [
        Probe { ..allowed },
        Probe { address_of: Lab::ipv6, ..allowed },
        Probe { from: STRANGER, ..blocked },
        Probe { address_of: Lab::ipv6, from: STRANGER, ..blocked },
        Probe { port: BLOCKED_PORT, ..blocked },
        Probe { payload: "GET /${jndi:ldap}", ..blocked },
    ]
};

pub(crate) fn main(args: Args) -> Result<Status> {
    let lab = Lab::new()?;
    let mut out = stdout();
    writeln!(
        out,
        "Made two namespaces, joined by the veth pair {} and {}.",
        Lab::CLIENT_INTERFACE,
        Lab::SERVER_INTERFACE
    )?;
    let rules = lab.server.enter(|| install(args.mode))??;
    writeln!(out, "Loaded the filter on {} in {} mode, with these rules:", Lab::SERVER_INTERFACE, args.mode)?;
    rules.changes_since(&Policy::default()).iter().try_for_each(|rule| writeln!(out, "  {rule}"))?;

    writeln!(out, "\nSending traffic:")?;
    let mut is_as_expected = true;
    for probe in &PROBES {
        let fate = match send(&lab, probe)? {
            Ok(has_arrived) => {
                is_as_expected &= has_arrived == probe.is_allowed;
                if has_arrived { "arrived" } else { "dropped" }
            }
            Err(NoSuchAddress) => "skipped",
        };
        let Probe { address_of, from, port, payload, .. } = probe;
        writeln!(out, "  {fate}  UDP from {} to port {port}: {payload:?}", address_of(*from))?;
    }
    connect_to_web_server(&lab).context("the filter let no TCP connection through")?;
    writeln!(out, "  arrived  TCP to port {WEB_PORT}")?;

    writeln!(out, "\n{}", lab.server.enter(|| stats::totals(Lab::SERVER_INTERFACE))??)?;
    drop(lab);
    writeln!(out, "The passed packets include ARP and neighbour discovery. Removed the namespaces.")?;
    if is_as_expected {
        Ok(Status::Success)
    } else {
        Err(Failure("the filter did not follow its rules".to_owned()).into())
    }
}

fn install(mode: Mode) -> Result<Policy> {
    let [ipv4, ipv6] = [Lab::ipv4, Lab::ipv6].map(|address_of| address_of(STRANGER));
    let rules = format!(
        "[block]\naddresses = ['{ipv4}', '{ipv6}']\nports = ['udp/{BLOCKED_PORT}']\nsignature = '{SIGNATURE}'"
    );
    let policy = rules.parse()?;
    let mut request = ApplyRequest::new(Some(&policy));
    (request.load, request.mode) = (Some((BuiltIn::filter(), Build::default())), Some(mode));
    filter::apply(&Interface::find(Lab::SERVER_INTERFACE)?, &request)?;
    Ok(policy)
}

/// The host has IPv6 switched off.
struct NoSuchAddress;

/// Whether the datagram arrives.
fn send(lab: &Lab, probe: &Probe) -> Result<Result<bool, NoSuchAddress>> {
    let destination = SocketAddr::new((probe.address_of)(Lab::SERVER_HOST), probe.port);
    let Ok(receiver) = lab.server.enter(|| UdpSocket::bind(destination))? else {
        return Ok(Err(NoSuchAddress));
    };
    let sender = lab.client.enter(|| UdpSocket::bind(((probe.address_of)(probe.from), 0)))??;
    receiver.set_read_timeout(Some(if probe.is_allowed { ARRIVAL_PATIENCE } else { DROP_PATIENCE }))?;
    sender.send_to(probe.payload.as_bytes(), destination)?;
    match receiver.recv(&mut [0; 64]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Ok(false)),
        received => Ok(received.map(|_| Ok(true))?),
    }
}

fn connect_to_web_server(lab: &Lab) -> Result<()> {
    let address = SocketAddr::new(Lab::ipv4(Lab::SERVER_HOST), WEB_PORT);
    let _listener = lab.server.enter(|| TcpListener::bind(address))??;
    lab.client.enter(|| TcpStream::connect_timeout(&address, ARRIVAL_PATIENCE))??;
    Ok(())
}
