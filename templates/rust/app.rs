//! Blocks the IPv4 addresses that are given as arguments, and prints the counters.
//!
//! The program must be loaded. aya's maps work alike whether it runs on the host or on a card.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData, MapInfo};
use aya::programs::{ProgramInfo, loaded_programs};

const PROGRAM: &str = "xdp_my_project";

fn main() -> Result<()> {
    let program = find_program()?;

    let mut blocked: HashMap<_, [u8; 4], u32> = find_map(&program, "blocked")?.try_into()?;
    for argument in std::env::args().skip(1) {
        let address: Ipv4Addr = argument.parse().with_context(|| format!("cannot block `{argument}`"))?;
        blocked.insert(address.octets(), 1, 0)?;
    }

    let counters: Array<_, [u64; 2]> = find_map(&program, "counters")?.try_into()?;
    let [passed, dropped] = counters.get(&0, 0)?;
    println!("{} blocked, {passed} passed, {dropped} dropped", blocked.keys().count());
    Ok(())
}

/// The copy that was loaded last. The kernel keeps 15 bytes of a name.
fn find_program() -> Result<ProgramInfo> {
    let name = &PROGRAM.as_bytes()[..PROGRAM.len().min(15)];
    let copies = loaded_programs().map_while(Result::ok).filter(|program| program.name() == name);
    copies.last().with_context(|| format!("cannot find `{PROGRAM}`; load it, and run this as root"))
}

fn find_map(program: &ProgramInfo, name: &str) -> Result<Map> {
    for id in program.map_ids()?.unwrap_or_default() {
        if MapInfo::from_id(id)?.name() == name.as_bytes() {
            return Ok(Map::from_map_data(MapData::from_id(id)?)?);
        }
    }
    anyhow::bail!("the program has no map `{name}`")
}
