//! `xdpfit new` and `xdpfit build`. The tutorial's test takes the Rust project further.

use std::fs;
use std::path::Path;
use std::process::Command;

use xdpfit::build::Project;
use xdpfit_testkit::{root, skip};

use crate::support::{Finished, Scratch, xdpfit};

#[test]
fn a_c_project_builds_offloads_and_passes_its_test() {
    if skip::without_tool("clang-19") {
        return;
    }
    let scratch = Scratch::new();
    let folder = scratch.path("My Filter");
    xdpfit!("new", folder, "--lang", "c").with_status(0);
    let built = xdpfit!("build", folder.join("tests"), "--format=json").with_status(0).json();
    assert!(built["object"].as_str().unwrap().ends_with("My Filter/target/xdpfit/my_filter.v3.o"), "{built}");
    let objects = built["objects"].as_array().unwrap().iter().map(|object| object["path"].as_str().unwrap());
    let [v2, v3] = Vec::from_iter(objects)[..] else { panic!("{built}") };
    assert_ne!(fs::read(v2).unwrap(), fs::read(v3).unwrap());
    for object in [v2, v3] {
        xdpfit!("check", object).with_status(0);
        let (maps, test) = (folder.join("tests/maps.json"), folder.join("tests/packets.json"));
        xdpfit!("run", object, "--maps", maps, "--expect", test).with_status(0);
    }
    assert_eq!(Finished::of(Command::new("make").current_dir(&folder)).with_status(0).stderr, "");

    let before = fs::read(v3).unwrap();
    fs::write(folder.join("other.bpf.c"), "int broken(").unwrap();
    xdpfit!("build", folder).fails(1, "other.bpf.c:1:").fails(1, "other.bpf.c was not compiled");
    assert_eq!(fs::read(v3).unwrap(), before);
    xdpfit!("build", folder, "--bin", "my_filter").with_status(0);
    xdpfit!("build", folder, "--bin", "mine").fails(2, "only `my_filter`, `other`");
}

fn binaries_in(folder: &Path) -> Vec<String> {
    let Project::Rust { programs, .. } = Project::find(folder).unwrap() else { panic!("it is in C") };
    programs.into_iter().map(|program| program.binary).collect()
}

#[test]
fn a_rust_project_stands_alone() {
    let scratch = Scratch::new();
    let created = xdpfit!("new", scratch.path("demo"), "--format=json").with_status(0).json();
    for file in created["files"].as_array().unwrap() {
        let text = fs::read_to_string(scratch.path("demo").join(file.as_str().unwrap())).unwrap();
        let leftovers = ["my_project", "@APP", "_APP@", "@PROGRAM", "@INSTALL", root().to_str().unwrap()];
        assert!(!leftovers.iter().any(|leftover| text.contains(leftover)), "{file}");
    }
    assert_eq!(binaries_in(&scratch.path("demo/app/src")), ["demo"]);
}

#[test]
fn the_program_is_found_outside_the_workspace_too() {
    let scratch = Scratch::new();
    for (package, rest) in [("old", ""), ("old-ebpf", "[dependencies]\naya-bpf = \"0.1\"\n[workspace]\n")] {
        fs::create_dir_all(scratch.path(package).join("src")).unwrap();
        scratch.file(&format!("{package}/src/main.rs"), "");
        scratch.file(&format!("{package}/Cargo.toml"), format!("[package]\nname = \"{package}\"\n{rest}"));
    }
    scratch.file("Cargo.toml", "[workspace]\nmembers = [\"old\"]\n");
    assert_eq!(binaries_in(scratch.folder()), ["old-ebpf"]);
}

#[test]
fn wrong_folders_are_refused_and_left_alone() {
    let scratch = Scratch::new();
    let readme = scratch.file("README.md", "mine");
    xdpfit!("new", scratch.folder()).fails(2, "is not empty");
    xdpfit!("new", readme).fails(2, "Not a directory");
    assert_eq!(
        (fs::read_to_string(readme).unwrap(), scratch.folder().read_dir().unwrap().count()),
        ("mine".into(), 1)
    );
    xdpfit!("build", scratch.folder()).fails(2, "help: start a project with `xdpfit new DIR`");
    scratch.file("Cargo.toml", "[package");
    xdpfit!("build", scratch.folder()).fails(2, "Cargo.toml");
}
