//! Putting a loaded program on an interface in place of what is there, and taking it off.
//!
//! Within a mode the kernel swaps programs in one step. A card and its host can each hold a program, so between
//! them the new one goes on before the old comes off. Only native and generic mode exclude each other: there the old
//! program must come off first, and is put back if the new one fails. The same goes for the card's half of a split
//! program, whose hand-overs must not reach another program on the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::netlink::Failure;
use crate::{Attachment, Error, Interface, Lab, Mode, pins, split, sys};

/// The most of a packet that a program can address on CoreNIC.
const CARD_INLINE_MTU: u32 = 1888;

/// Detaches every program from `interface`, and returns them. Another loader's program takes `force`.
pub fn unload(interface: &Interface, force: bool) -> Result<Vec<Attachment>, Error> {
    let attachments = removable_attachments(interface, force)?;
    // The card's goes first, since it may hand packets over to the host's.
    attachments.iter().rev().try_for_each(|attachment| take_off(interface, attachment))?;
    Ok(attachments)
}

pub(crate) fn take_off(interface: &Interface, attachment: &Attachment) -> Result<(), Error> {
    detach(interface, attachment, link_of(interface, attachment)?)?;
    pins::remove(interface, attachment)
}

pub(crate) fn removable_attachments(interface: &Interface, force: bool) -> Result<Vec<Attachment>, Error> {
    let attachments = interface.attachments()?;
    match attachments.iter().find(|attachment| attachment.record.is_none()) {
        Some(foreign) if !force => Err(Error::ForeignProgram {
            interface: interface.name.clone(),
            program: foreign.name().to_owned(),
            id: foreign.id,
        }),
        _ => Ok(attachments),
    }
}

/// Attaches `new`, and detaches everything in `old`. After a failure `old` is still running.
pub(crate) fn replace(interface: &Interface, old: &[Attachment], new: &Attachment) -> Result<(), Error> {
    let (mode, new) = (new.mode, new.fd());
    let (mut removed, mut same_mode, mut other_side) = (Vec::new(), None, None);
    let mut attach = || {
        for attachment in old.iter().rev() {
            let link = link_of(interface, attachment)?;
            let must_go_first = attachment.hands_over() && mode != Mode::Offload;
            if (attachment.mode == Mode::Offload) != (mode == Mode::Offload) && !must_go_first {
                other_side = Some((attachment, link));
            } else if attachment.mode == mode && link.is_none() {
                same_mode = Some(attachment.fd());
            } else {
                detach(interface, attachment, link)?;
                removed.push(attachment);
            }
        }
        interface
            .swap_program(mode, same_mode, Some(new))
            .map_err(|failure| explain(interface, mode, new, failure))
    };
    if let Err(error) = attach() {
        for attachment in removed.into_iter().rev() {
            // This fails only if the interface has gone or has been given another program, which `error` tells.
            let _ = interface.swap_program(attachment.mode, None, Some(attachment.fd()));
        }
        return Err(error);
    }
    if other_side.is_some() && old.iter().any(Attachment::hands_over) {
        split::wait_for_hand_overs();
    }
    other_side.map_or(Ok(()), |(attachment, link)| detach(interface, attachment, link))?;
    old.iter().try_for_each(|attachment| pins::remove(interface, attachment))
}

/// Other loaders may attach through a BPF link, which netlink cannot touch.
fn link_of(interface: &Interface, attachment: &Attachment) -> Result<Option<OwnedFd>, Error> {
    if attachment.record.is_some() {
        return Ok(None);
    }
    sys::find_xdp_link(attachment.id, interface.index)
        .map_err(|cause| Error::system("list the BPF links", cause))
}

fn detach(interface: &Interface, attachment: &Attachment, link: Option<OwnedFd>) -> Result<(), Error> {
    let action = format!("detach the program from {}", interface.name);
    match link {
        Some(link) => sys::detach_link(link.as_fd()).map_err(|cause| Error::system(action, cause)),
        None => interface
            .swap_program(attachment.mode, Some(attachment.fd()), None)
            .map_err(|failure| swap_error(interface, action, failure)),
    }?;
    if attachment.hands_over() {
        split::wait_for_hand_overs();
    }
    Ok(())
}

/// Drivers report an MTU that is too large with various error numbers, so their words count too.
fn explain(interface: &Interface, mode: Mode, program: BorrowedFd, failure: Failure) -> Error {
    let name = interface.name.clone();
    let blames_mtu = failure.explanation.as_ref().is_some_and(|words| words.to_uppercase().contains("MTU"));
    let too_large =
        |largest| Error::MtuTooLarge { interface: name.clone(), mode, mtu: interface.mtu, largest };
    match (mode, failure.errno) {
        (Mode::Offload, libc::EOPNOTSUPP) if interface.mtu > CARD_INLINE_MTU => {
            too_large(Some(CARD_INLINE_MTU))
        }
        (Mode::Native, errno) if errno == libc::ERANGE || blames_mtu => {
            too_large(interface.peer.and_then(|_| largest_veth_mtu(program)))
        }
        (Mode::Native, libc::EOPNOTSUPP) => Error::UnsupportedMode { interface: name, mode },
        _ => swap_error(interface, format!("attach the program to {name} in {mode} mode"), failure),
    }
}

fn swap_error(interface: &Interface, action: String, failure: Failure) -> Error {
    match failure.errno {
        libc::ENODEV => Error::NoSuchInterface { interface: interface.name.clone() },
        // With a master device, such as a bond, `EEXIST` means that the master has a program.
        libc::EEXIST
            if Interface::find(&interface.name).is_ok_and(|now| now.program_ids != interface.program_ids) =>
        {
            Error::Raced { interface: interface.name.clone() }
        }
        _ => Error::system(action, failure),
    }
}

/// The limit depends on how the kernel was built. A veth that runs the program lowers its peer's maximum to it, so
/// it can be read from a scratch pair.
fn largest_veth_mtu(program: BorrowedFd) -> Option<u32> {
    let lab = Lab::new().ok()?;
    let attach =
        || Interface::find(Lab::SERVER_INTERFACE).ok()?.swap_program(Mode::Native, None, Some(program)).ok();
    lab.server.enter(attach).ok()??;
    lab.client.enter(|| Interface::find(Lab::CLIENT_INTERFACE)).ok()?.ok()?.max_mtu
}
