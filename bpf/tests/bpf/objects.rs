use std::path::Path;

use xdpfit_bpf::{Code, Insn, Linkage, MapKind, Object, ObjectError, Param, Program, ProgramKind, Slot};
use xdpfit_loader::{Build, BuiltIn};
use xdpfit_testkit::{corpus, files_in, read, skip};

use crate::fixture;

fn function_names(program: &Program) -> Vec<&str> {
    program.functions.iter().map(|function| &*function.name).collect()
}

#[test]
fn the_corpus_is_linked_as_libbpf_links_it() {
    for entry in corpus::accepted() {
        let (ours, loaded) = (entry.program().code, Code::decode(&entry.driver().bpf).unwrap());
        assert_eq!(ours.len(), loaded.len(), "{}", entry.label());
        // libbpf names maps by descriptor.
        for (slot, insn) in ours.iter().filter(|(_, insn)| insn.map().is_none()) {
            assert_eq!(loaded.get(slot), Some(insn), "{} at {slot}", entry.label());
        }
    }
}

#[test]
fn each_program_gets_the_functions_that_it_reaches_depth_first() {
    let object = Object::parse(&fixture("linking")).unwrap();
    let programs: Vec<_> = object.programs.iter().map(|it| (it.kind, function_names(it))).collect();
    let expected = [
        (ProgramKind::Xdp, vec!["nested", "middle", "leaf", "last"]),
        (ProgramKind::Xdp, vec!["with_globals", "global", "hidden"]),
        (ProgramKind::Tc, vec!["classify", "last"]),
    ];
    assert_eq!(programs, expected);
    assert_eq!(object.other_programs, [("probe".to_owned(), "kprobe/xdp_do_redirect".to_owned())]);
    assert_eq!(object.programs[0].license, "Dual MIT/GPL");

    let linkages: Vec<_> = object.programs[1].functions.iter().map(|it| it.linkage.clone()).collect();
    let params = vec![Param::Context, Param::Memory(8), Param::Scalar];
    assert_eq!(
        linkages,
        [Linkage::Static, Linkage::Global { params, returns_scalar: true }, Linkage::Static]
    );
}

#[test]
fn maps_and_global_data_are_read() {
    let program = Object::parse(&fixture("linking")).unwrap().programs.remove(0);
    let text = program.to_string();
    let mut declarations: Vec<_> =
        text.lines().filter(|line| line.contains("size=") || line.contains("key=")).collect();
    declarations.sort_unstable();
    let expected = [
        ".data .bss size=8",
        ".data .data size=4 64000000",
        ".map apple array key=4 value=8 entries=2",
        ".map outer array_of_maps key=4 value=4 entries=3 inner=(array key=4 value=8 entries=2)",
        ".map zebra hash key=6 value=16 entries=7 flags=0x1 lock=8",
        ".rodata .rodata size=8 0100000005000000",
    ];
    assert_eq!(declarations, expected);
    for reference in ["= map[apple]", "= &map[.rodata] + 4", "= &map[.bss] + 0", "= &map[.bss] + 4"] {
        assert!(text.contains(reference), "{reference} is not in\n{text}");
    }
}

#[test]
fn source_lines_follow_their_functions() {
    let program = Object::parse(&fixture("linking")).unwrap().programs.remove(2);
    let (slot, _) = program.code.iter().find(|(_, insn)| insn.to_string().ends_with("*= 3")).unwrap();
    let line = program.line_at(slot).unwrap();
    assert_eq!((line.file.trim_start_matches("./"), line.text.trim()), ("linking.c", "return x * 3;"));
    let source = include_str!("../fixtures/linking.c");
    assert_eq!(source.lines().nth(line.line as usize - 1), Some(&*line.text));
}

#[test]
fn what_needs_a_kernel_is_named_and_not_guessed() {
    let programs = Object::parse(&fixture("unresolved")).unwrap().programs;
    let needs: Vec<Vec<_>> =
        programs.iter().map(|it| it.unresolved.iter().map(ToString::to_string).collect()).collect();
    let expected: [&[&str]; 4] = [
        &["a call to the kernel function `bpf_xdp_metadata_rx_timestamp`"],
        &["a use of the extern variable `LINUX_KERNEL_VERSION`"],
        &["a CO-RE relocation against the kernel's type `iphdr`"],
        &[],
    ];
    assert_eq!(needs, expected);
    for program in &programs[..2] {
        assert!(matches!(program.code[program.unresolved[0].slot], Insn::Unknown { .. }));
    }
}

#[test]
fn aya_objects_have_legacy_maps_and_only_reachable_code() {
    let mut object = Object::parse(BuiltIn::filter().object(Build::V3)).unwrap();
    assert!(object.maps.iter().any(|def| def.kind == MapKind::HASH && def.max_entries > 0));
    let program = object.programs.remove(0);
    assert!(!function_names(&program).contains(&"memmove"));
    assert!(program.line_at(Slot(1)).is_some_and(|line| line.file.ends_with(".rs")));
}

#[test]
fn debians_objects_are_read() {
    let folder = format!("/usr/lib/{}-linux-gnu/bpf", std::env::consts::ARCH);
    if skip::without_file(&folder) {
        return;
    }
    for path in files_in(Path::new(&folder), "o") {
        let object =
            Object::parse(&read(&path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        assert_eq!(object.programs.is_empty(), path.ends_with("xdpdump_bpf.o"), "{}", path.display());
    }
}

#[test]
fn wrong_files_are_told_apart() {
    let patched = |patch: &[(usize, u8)]| {
        let mut bytes = fixture("no_xdp");
        patch.iter().for_each(|&(at, byte)| bytes[at] = byte);
        Object::parse(&bytes).unwrap_err()
    };
    assert_eq!(Object::parse(&[]), Err(ObjectError::Empty));
    assert_eq!(patched(&[(1, b'X')]), ObjectError::NotElf);
    assert_eq!(patched(&[(18, 62)]), ObjectError::NotBpf(62));
    assert_eq!(patched(&[(5, 2), (18, 0), (19, 247)]), ObjectError::BigEndian);
    assert!(matches!(Object::parse(&vec![0; Object::MAX_BYTES + 1]), Err(ObjectError::TooLarge { .. })));
    let whole = fixture("no_xdp");
    for length in 4..whole.len() {
        assert!(matches!(Object::parse(&whole[..length]), Err(ObjectError::Damaged(_))), "cut to {length}");
    }
}

#[test]
fn a_damaged_object_is_refused_or_consistent() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for original in [fixture("linking"), fixture("unresolved")] {
        for _ in 0..5000 {
            let mut bytes = original.clone();
            for _ in 0..rng.u8(1..6) {
                let (at, any) = (rng.usize(..bytes.len()), rng.u8(..));
                bytes[at] = [0, 1, 0x7f, 0xff, any][rng.usize(..5)];
            }
            let Ok(object) = Object::parse(&bytes).inspect_err(|_| refused += 1) else { continue };
            for program in object.programs {
                assert_eq!(program.functions.last().unwrap().slots.end, program.code.end());
                assert!(program.unresolved.iter().all(|it| it.slot < program.code.end()));
                assert!(program.lines.keys().all(|&slot| slot < program.code.end()));
            }
        }
    }
    assert!((500..9500).contains(&refused), "{refused} were refused, so the damage is not of the right kind");
}

#[test]
fn a_lock_and_a_timer_are_found_in_nested_structs() {
    let source = r#"
        struct value { __u64 count; struct { __u64 due; struct bpf_timer timer; } expiry; struct bpf_spin_lock lock; };
        struct { __uint(type, 1); __uint(max_entries, 1); __type(key, int); __type(value, struct value); } m SEC(".maps");"#;
    let Some(object) = crate::compile(source, &[]) else { return };
    let def = Object::parse(&object).unwrap().maps.remove(0);
    assert_eq!((def.timer, def.spin_lock), (Some(16), Some(32)));
}
