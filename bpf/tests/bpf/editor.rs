//! The editor reads back all that it writes. These tests add other loaders, and the kernel.

use xdpfit_bpf::{MapDef, MapKind, Object, ObjectEditor, Program};
use xdpfit_testkit::loaders::{self, Loader};
use xdpfit_testkit::{Case, skip};
use xdpfit_world::{Room, Verdict};

use crate::{compile, fixture};

/// aya does not read `.values`.
const BUT_AYA: [Loader; 3] = [Loader::Libbpf, Loader::Iproute2, Loader::Cilium];

fn rewrite(input: &[u8], programs: &[Program], removed: &[&str]) -> (Vec<u8>, Object) {
    let written = ObjectEditor::new(input).unwrap().rewrite(programs, removed, &[]).unwrap();
    let object = Object::parse(&written).unwrap();
    (written, object)
}

fn check_loads(object: &[u8], with: &[Loader]) {
    if !loaders::are_missing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, object).unwrap();
        for loader in with {
            loader.load(file.path()).unwrap_or_else(|why| panic!("{loader:?}: {why}"));
        }
    }
}

fn names<'a, T>(things: &'a [T], name: impl Fn(&'a T) -> &'a String) -> Vec<&'a str> {
    things.iter().map(|thing| &**name(thing)).collect()
}

/// A program that uses each of its maps, and calls a static and a global function.
fn made_up(name: &str, maps: &str) -> Program {
    let declared = format!("{maps}\nexit").parse::<Program>().unwrap().maps;
    let uses = String::from_iter(declared.iter().map(|def| match def.is_global_data() {
        true => format!("r1 = &map[{}] + 1\n", def.name),
        false => format!("r1 = map[{}]\n", def.name),
    }));
    let text = format!(
        "{maps}\n.global twice scalar\n{name}: {uses}r1 = 1\ncall count\nr1 = 1\ncall twice\nexit
        count: r0 = r1\nexit\ntwice: r0 = 2\nexit"
    );
    text.parse().unwrap()
}

#[test]
fn values_are_read_and_every_engine_follows_them() {
    let program = Object::parse(&fixture("stages")).unwrap().programs.remove(0);
    let values =
        |name| Vec::from_iter(program.maps.iter().find(|def| def.name == name).unwrap().values.clone());
    assert_eq!(
        (values("tables"), values("stages")),
        (vec![(2, "first".into())], vec![(1, "last_stage".into())])
    );
    let case = Case { program, maps: Default::default(), packets: vec![vec![0; 64]] };
    let outcome = case.interpret(Room::KERNEL).unwrap();
    assert_eq!(outcome.packets[0].verdict, Verdict::XdpDrop);
    if !skip::without_root() {
        assert_eq!(outcome.check(&case.run_in_kernel().unwrap()), Ok(()));
    }
}

#[test]
fn any_of_the_programs_can_be_written_back_again_and_again() {
    let mut bytes = fixture("stages");
    let original = Object::parse(&bytes).unwrap();
    for chosen in [0..1, 1..2, 0..2] {
        let (written, object) = rewrite(&bytes, &Object::parse(&bytes).unwrap().programs[chosen], &[]);
        assert_eq!(object.maps, original.maps);
        for (new, old) in object.programs.iter().zip(&original.programs) {
            assert_eq!((&new.name, &new.code, &new.lines), (&old.name, &old.code, &old.lines));
        }
        check_loads(&written, &BUT_AYA);
        bytes = written;
    }
}

#[test]
fn maps_are_added_resized_retyped_and_removed() {
    let input = fixture("stages");
    let mut card = made_up(
        "entry_card",
        ".map ring perf_event_array key=4 value=4 entries=0
        .map new_hash hash key=13 value=3 entries=9
        .map globals array key=4 value=40 entries=1
        .map locked hash key=6 value=8 entries=1 lock=4",
    );
    let mut flows = Object::parse(&input).unwrap().maps.into_iter().find(|def| def.name == "flows").unwrap();
    (flows.kind, flows.value_size, flows.max_entries) = (MapKind::HASH, 24, 1000);
    card.maps.push(flows);
    let host = made_up(
        "entry_host",
        ".map globals array key=4 value=40 entries=1\n.data .data size=3 0102\n.data .bss size=9",
    );

    let (written, object) = rewrite(&input, &[card, host], &["entry", "last_stage"]);
    assert_eq!(names(&object.programs, |it| &it.name), ["entry_card", "entry_host"]);
    assert_eq!(
        names(&object.maps, |it| &it.name),
        ["ring", "new_hash", "globals", "locked", "flows", ".data", ".bss"]
    );
    assert_eq!(object.maps[4].key_type().unwrap().name, "flow");
    check_loads(&written, &Loader::ALL);
}

#[test]
fn what_other_code_needs_stays_and_cannot_change() {
    let input = fixture("stages");
    let (written, object) = rewrite(&input, &[made_up("entry", "")], &[]);
    assert_eq!(names(&object.maps, |it| &it.name), ["first", "tables", ".bss"]);
    check_loads(&written, &BUT_AYA);

    let refusal = |programs: &[Program], removed: &[&str]| {
        ObjectEditor::new(&input).unwrap().rewrite(programs, removed, &[]).unwrap_err().to_string()
    };
    assert!(refusal(&[made_up("entry", ".data .bss size=64")], &[]).contains("other code still uses it"));
    assert!(refusal(&[], &["last_stage"]).contains("holds `last_stage`, which is gone"));
    let [one, other] = [("one", 1), ("other", 2)]
        .map(|(name, n)| made_up(name, &format!(".map m hash key=4 value=4 entries={n}")));
    assert!(refusal(&[one, other], &[]).contains("disagree on the map `m`"));
}

#[test]
fn program_arrays_and_maps_of_maps_can_be_declared_anew() {
    let maps = ".map inner array key=4 value=4 entries=1
        .map outer hash_of_maps key=4 value=4 entries=2 inner=(array key=4 value=4 entries=1) values=(1=inner)
        .map jumps prog_array key=4 value=4 entries=3 values=(2=last_stage)";
    check_loads(&rewrite(&fixture("stages"), &[made_up("entry", maps)], &[]).0, &BUT_AYA);
}

#[test]
fn an_object_without_btf_gets_what_its_new_maps_need() {
    let Some(input) = compile(r#"SEC("xdp") int plain(void *ctx) { return 2; }"#, &["-g0"]) else { return };
    let mut program: Program =
        ".map m hash key=4 value=4 entries=1\nplain: r1 = map[m]\nr0 = 2\nexit".parse().unwrap();
    program.maps.push(MapDef::new("unused", MapKind::ARRAY, 4, 8, 2));
    check_loads(&rewrite(&input, &[program], &[]).0, &Loader::ALL);
}

#[test]
fn an_object_with_legacy_maps_keeps_their_style() {
    let source = r#"
        struct { __u32 type, key_size, value_size, max_entries, flags, id, pinning; }
            gone SEC("maps") = {1, 4, 4, 1}, kept SEC("maps") = {2, 4, 4, 1};
        SEC("xdp") int legacy(void *ctx) { __u32 key = 0; return !bpf_map_lookup_elem(&kept, &key); }"#;
    let Some(input) = &compile(source, &[]) else { return };
    let mut program: Program =
        ".map kept array key=4 value=4 entries=1\nlegacy: r1 = map[kept]\nr0 = 2\nexit".parse().unwrap();
    program.maps[0].max_entries += 1;
    program.maps.push(MapDef::new("added", MapKind::HASH, 3, 5, 7));
    let (written, _) = rewrite(input, &[program], &[]);
    assert_eq!(Object::section(&written, ".maps"), Ok(None));
    // libbpf no longer reads such maps.
    check_loads(&written, &[Loader::Aya, Loader::Cilium]);
}

#[test]
fn iterators_stay_declared_only_while_they_are_called() {
    let source = r#"
        struct bpf_iter_num { __u64 state; };
        extern int bpf_iter_num_new(struct bpf_iter_num *it, int start, int end) __ksym;
        extern int *bpf_iter_num_next(struct bpf_iter_num *it) __ksym;
        extern void bpf_iter_num_destroy(struct bpf_iter_num *it) __ksym;
        static int stop(__u32 index, void *data) { return 1; }
        SEC("xdp") int loops(struct xdp_md *ctx) {
            struct bpf_iter_num it;
            bpf_iter_num_new(&it, 0, 10);
            while (bpf_iter_num_next(&it)) ;
            bpf_iter_num_destroy(&it);
            return bpf_loop(3, stop, 0, 0);
        }"#;
    let Some(input) = compile(source, &[]) else { return };
    let programs = Object::parse(&input).unwrap().programs;
    check_loads(&rewrite(&input, &programs, &[]).0, &[Loader::Libbpf]);
    check_loads(&rewrite(&input, &[made_up("loops", "")], &[]).0, &Loader::ALL);
}

#[test]
fn a_section_of_opaque_bytes_is_written_replaced_and_removed() {
    let mut bytes = fixture("stages");
    for contents in [&b"first"[..], b"\0second", b""] {
        bytes = ObjectEditor::new(&bytes).unwrap().rewrite(&[], &[], &[(".note.test", contents)]).unwrap();
        assert_eq!(Object::section(&bytes, ".note.test"), Ok(Some(contents).filter(|it| !it.is_empty())));
    }
    let editor = ObjectEditor::new(&bytes).unwrap();
    check_loads(&editor.rewrite(&[], &[], &[(".xdpfit.test", b"abc")]).unwrap(), &BUT_AYA);
}

#[test]
fn a_damaged_object_is_refused_or_written() {
    let (original, mut rng, mut written) = (fixture("stages"), fastrand::Rng::with_seed(2), 0);
    for _ in 0..500 {
        let mut bytes = original.clone();
        for _ in 0..rng.u8(1..6) {
            let (at, any) = (rng.usize(..bytes.len()), rng.u8(..));
            bytes[at] = [0, 1, 0x7f, 0xff, any][rng.usize(..5)];
        }
        let (Ok(object), Ok(editor)) = (Object::parse(&bytes), ObjectEditor::new(&bytes)) else { continue };
        written += usize::from(editor.rewrite(&object.programs, &[], &[]).is_ok());
    }
    assert!((50..480).contains(&written), "{written} were written, so the damage is not of the right kind");
}
