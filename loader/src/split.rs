//! Loads the two halves of a split program: one on the card, and one on the host that finishes what it hands over.
//!
//! A hand-over is a packet with a prefix, and must meet a host half before anything else. So the host half goes on
//! first and comes off last. It drops a prefix that lacks its own secret, so while the halves are of different loads,
//! or the card has none, no packet from the wire or from another card half is resumed.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};
use std::{io, thread};

use serde::{Deserialize, Serialize};
use xdpfit_bpf::{MapId, Program};

use crate::attach::{removable_attachments, replace, take_off};
use crate::inherit::{self, Inheritance};
use crate::instance::{Home, Instance};
use crate::load::{self, Created};
use crate::sys::{self, Map};
use crate::{Attachment, Error, Interface, LoadRequest, Loaded, Mode};

/// Far longer than a packet waits in a receive ring that is being polled.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// What the record of one half says about the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OtherHalf {
    /// The kernel's id for its program.
    pub id: u32,
}

impl Attachment {
    /// If it is half of a split program, the other half, attached or not.
    pub fn other_half(&self) -> Option<OtherHalf> {
        self.record.as_ref()?.other_half
    }

    pub(crate) fn hands_over(&self) -> bool {
        self.mode == Mode::Offload && self.other_half().is_some()
    }
}

/// Lets the hand-overs of a card half that has just gone reach the host half.
pub(crate) fn wait_for_hand_overs() {
    thread::sleep(DRAIN_TIME);
}

pub(crate) fn load(
    interface: &Interface,
    request: &LoadRequest,
    host_half: &Program,
) -> Result<Loaded, Error> {
    if let Some(mode) = request.mode.filter(|&mode| mode != Mode::Offload) {
        return Err(Error::Unsupported(format!(
            "this program is split between a card and the host, so it cannot run in {mode} mode\n\
             help: use `--mode offload`, or load the object as it was before the split"
        )));
    }
    let replaced = removable_attachments(interface, request.force)?;
    let card = load::home(interface, Some(Mode::Offload))?;

    let card_request = LoadRequest { all_maps: false, ..*request };
    let for_card = Inheritance::find(&replaced, &card_request, card, &BTreeMap::new());
    let on_card = for_card.instantiate(&card_request, BTreeMap::new())?;
    // Each half holds every map, so that user space finds them all through either.
    let host_request = LoadRequest { program: host_half, ..*request };
    let for_host = Inheritance::find(&replaced, &host_request, Home::Host, &on_card.maps);
    let on_host = for_host.instantiate(&host_request, copies(&on_card.maps)?)?;
    let on_card = Instance { maps: copies(&on_host.maps)?, ..on_card };

    let since = for_card.since().into_iter().chain(for_host.since()).min().unwrap_or_else(SystemTime::now);
    let record = |other: &Instance| {
        let id = sys::program_id(other.fd.as_fd())
            .map_err(|cause| Error::system("mark the program as xdpfit's", cause))?;
        let name = request.program.name.strip_suffix("_card").unwrap_or(&request.program.name);
        let mut record = load::record(name, request, since);
        record.other_half = Some(OtherHalf { id });
        Ok::<_, Error>(record)
    };
    let (card_record, host_record) = (record(&on_host)?, record(&on_card)?);
    let card_half = Created::of(on_card, request.program).mark(card_record, Some(Mode::Offload), true)?;
    let host_half = Created::of(on_host, host_half).mark(host_record, None, true)?;
    request.image.map_or(Ok(()), |image| card_half.require_code(image))?;
    let rollbacks = [for_card.prepare_rollback(request)?, for_host.prepare_rollback(request)?];
    load::fill(&card_half, request)?;

    let kept_maps = [for_card.names(), for_host.names()].concat();
    let mut loaded = attach_both(interface, replaced, card_half, host_half)?;
    rollbacks.into_iter().for_each(inherit::Rollback::cancel);
    loaded.discarded = inherit::discarded(interface, &loaded, &kept_maps);
    let unpinned = request.program.maps.iter().filter(|def| def.pinned).map(|def| def.name.clone()).collect();
    Ok(Loaded { kept_maps, unpinned, ..loaded })
}

fn copies(maps: &BTreeMap<MapId, Map>) -> Result<BTreeMap<MapId, Map>, Error> {
    let copies = maps.iter().map(|(&id, map)| Ok((id, map.try_clone()?))).collect::<io::Result<_>>();
    copies.map_err(|cause| Error::system("share the maps between the halves", cause))
}

/// If the card refuses its half, the host gets back what it had.
fn attach_both(
    interface: &Interface,
    replaced: Vec<Attachment>,
    card_half: Attachment,
    mut host_half: Attachment,
) -> Result<Loaded, Error> {
    let (old_card, old_host): (Vec<_>, Vec<_>) =
        replaced.into_iter().partition(|old| old.mode == Mode::Offload);
    // Only within one mode are two programs swapped in one step, so a host half that is replaced decides the mode.
    let old_mode = old_host.iter().find(|old| old.other_half().is_some()).map(Attachment::mode);
    host_half.mode = old_mode.unwrap_or(Mode::Native);
    // A driver that offloads need not have native XDP as well, and has various ways to say so.
    let attached = replace(interface, &old_host, &host_half);
    let fell_back = attached.is_err() && old_mode.is_none();
    if fell_back {
        host_half.mode = Mode::Generic;
        replace(interface, &old_host, &host_half)?;
    } else {
        attached?;
    }
    if let Err(error) = replace(interface, &old_card, &card_half) {
        // This fails only if the interface has gone or has been given another program, which `error` tells.
        let _ = match old_host.first() {
            Some(old) => replace(interface, &[host_half], old),
            None => take_off(interface, &host_half),
        };
        return Err(error);
    }
    let replaced = old_host.into_iter().chain(old_card).collect();
    Ok(Loaded { host_half: Some(host_half), fell_back, ..Loaded::new(card_half, replaced) })
}
