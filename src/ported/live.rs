//! The view of a program that is attached, or is about to be.

use std::io::Read;

use xdpfit_loader::{Attachment, LiveMap, LoadRequest};
use xdpfit_world::{Contents, Maps};

use super::{Clocks, Layout, Server, Store, StoreError, View};
use crate::Program;

/// The maps of an attached program, as the kernel or the card has them.
#[derive(Clone, Copy, Debug)]
pub struct LiveMaps<'a>(pub &'a Attachment);

/// The original maps of an attached program. For one that was not ported, they are just its maps.
pub fn view_of(attachment: &Attachment) -> Result<View<LiveMaps<'_>>, StoreError> {
    let note = attachment.record().and_then(|record| record.notes.get(LoadRequest::LAYOUT));
    let layout = note.map(|json| Layout::from_json(json.as_bytes())).transpose()?;
    Ok(View::new(layout.unwrap_or_default(), LiveMaps(attachment)))
}

impl LiveMaps<'_> {
    fn map(&self, name: &str) -> Result<LiveMap<'_>, StoreError> {
        self.0.map(name).ok_or_else(|| format!("the program has no map `{name}`").into())
    }
}

impl Store for LiveMaps<'_> {
    fn lookup(&mut self, map: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self.map(map)?.get(key)?)
    }

    fn update(&mut self, map: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        Ok(self.map(map)?.set(key, value)?)
    }

    fn delete(&mut self, map: &str, key: &[u8]) -> Result<(), StoreError> {
        Ok(self.map(map)?.remove(key)?)
    }

    fn keys(&mut self, map: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        Ok(self.map(map)?.entries()?.into_iter().map(|entry| entry.key).collect())
    }
}

/// What the new maps of a ported program must hold before it is attached to an interface: `entries`, which are in
/// the original's terms, the initial values, the interface's index, the time, and a split program's secret.
pub fn first_entries(
    layout: &Layout,
    program: &Program,
    entries: &Contents,
    interface: u32,
    time: Clocks,
) -> Result<Contents, StoreError> {
    let mut view = View::new(layout.clone(), Maps::new(&program.maps)?);
    view.start(interface)?;
    if !layout.splits().is_empty() {
        view.set_secret(random_secret()?)?;
    }
    view.write_contents(entries)?;
    let mut maps = view.into_store();
    Server::new(layout.clone()).tick(&mut maps, time)?;
    let mut contents = maps.contents();
    contents.retain(|name, _| layout.map_names().any(|holder| holder == name));
    // The other maps take their entries as they were given, since `contents` leaves out an array's zeros.
    contents.extend(entries.clone().into_iter().filter(|(name, _)| !layout.has_changed(name)));
    Ok(contents)
}

fn random_secret() -> std::io::Result<u64> {
    let mut bytes = [0; 8];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}
