//! What a ported object stores, and the records that it sends.

use xdpfit::bpf::interpret;
use xdpfit::offload::equivalence::explore;
use xdpfit::offload::view::{Clocks, Layout, LayoutError, Server, Store, View};
use xdpfit::world::{Maps, Room, World};
use xdpfit::{ObjectFile, Program, opt};

const STORED: &str = include_str!("fixtures/layout-v1.bpf");

/// The program adds word 17 of a route, a global 9 and the interface's index, and notes when it saw that sum.
#[test]
fn a_stored_layout_keeps_its_meaning() {
    let (program, layout) = (STORED.parse::<Program>().unwrap(), Layout::of_file(STORED.as_bytes()).unwrap());
    assert!(STORED.ends_with(&format!("{}\n", layout.to_json())));
    let names = Vec::from_iter(layout.original_maps(&program.maps).into_iter().map(|def| def.name));
    assert_eq!(names, ["routes", "seen", "times", ".data", "spare"]);

    let mut view = View::new(layout.clone(), World::new(Maps::new(&program.maps).unwrap(), Room::CARD));
    view.start(3).unwrap();
    Server::new(layout).tick(view.store_mut(), Clocks::all(77)).unwrap();
    let route = [&[0xee; 68][..], &[100, 0, 0, 0]].concat();
    view.update("routes", &[8, 0, 0, 0, 10, 0, 0, 0], &route).unwrap();
    view.store_mut().receive(&[32, 0, 0, 0, 10, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0]);
    interpret(&program, view.store_mut()).unwrap();

    assert_eq!(view.entries("seen").unwrap(), [(vec![112, 0, 0, 0], 77u64.to_le_bytes().to_vec())]);
    assert_eq!(view.entries("routes").unwrap(), [(vec![8, 0, 0, 0, 10, 0, 0, 0], route)]);
    assert_eq!(view.lookup(".data", &[0; 4]).unwrap().unwrap(), [5, 0, 0, 0, 9, 0, 0, 0]);
}

#[test]
fn a_layout_whose_sizes_disagree_is_refused() {
    let damaged = STORED.replace(r#""counters":[]"#, r#""counters":[{"start":0,"end":4000000000}]"#);
    assert!(matches!(Layout::of_file(damaged.as_bytes()), Err(LayoutError::Damaged(_))));
}

#[test]
fn a_log_that_does_not_fit_is_removed() {
    let mut options = opt::Options::default();
    options.port = true;
    let outcome = opt::optimize(&ObjectFile::built_in("filter_log").unwrap(), &options).unwrap();
    assert!(outcome.optimized.programs[0].after.works() && outcome.optimized.layout.is_gone("AYA_LOGS"));
}

#[test]
fn a_record_of_aya_log_is_decoded() {
    if xdpfit_testkit::skip::without_root() {
        return;
    }
    let object = ObjectFile::built_in("filter_log").unwrap();
    let program = object.program().unwrap();
    let mut world = World::new(Maps::new(&program.maps).unwrap(), Room::CARD);
    let record = explore(program, Room::CARD).trials.iter().find_map(|trial| {
        trial.prepare(&mut world);
        interpret(program, &mut world).unwrap();
        world.events.pop()
    });
    let mut decoder = xdpfit::loader::LogDecoder::new().unwrap();
    let message = decoder.decode(&record.unwrap().data).unwrap().unwrap();
    assert!(message.starts_with("INFO") && message.contains("drop"), "{message}");
    assert_eq!(decoder.decode(&[]).unwrap(), None);
}
