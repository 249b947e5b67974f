//! Which functions are programs, and what their sections and their code say of them.

use xdpfit_bpf::{Attach, Object, ProgramKind, SectionKind};
use xdpfit_testkit::corpus;
use xdpfit_testkit::loaders::{self, Loader};

use crate::compile;

const XDP: &str = "(struct xdp_md *ctx) { return ctx->rx_queue_index; }";

#[test]
fn a_name_is_known_if_libbpf_loads_it() {
    use Attach::{CpuMap, DevMap, Device};
    for (name, attach, takes_fragments) in [
        ("xdp", Device, false),
        ("?xdp", Device, false),
        ("xdp/filter", Device, false),
        ("xdp_filter", Device, false),
        ("filter", Device, false),
        ("xdp.frags", Device, true),
        ("?xdp.frags", Device, true),
        ("xdp/devmap", DevMap, false),
        ("xdp.frags/devmap", DevMap, true),
        ("xdp_devmap/old", DevMap, false),
        ("xdp_devmap", Device, false),
        ("xdp/cpumap", CpuMap, false),
        ("xdp.frags/cpumap", CpuMap, true),
    ] {
        let kind = SectionKind::of(name);
        assert_eq!((kind.attach, kind.takes_fragments), (attach, takes_fragments), "{name}");
        let Some(object) = compile(&format!(r#"SEC("{name}") int f{XDP}"#), &[]) else { return };
        assert_eq!(Object::parse(&object).unwrap().programs[0].section_kind(), kind);
        // bpftool fails to pin a program that a `?` has kept from loading.
        if !name.starts_with('?') && !loaders::are_missing() {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, object).unwrap();
            assert_eq!(Loader::Libbpf.load(file.path()).is_ok(), kind.is_known, "{name}");
        }
    }
}

#[test]
fn a_function_without_a_telling_section_is_a_program_if_nothing_speaks_against_it() {
    use ProgramKind::{Tc, Xdp};
    let untyped = "(void *ctx) { return 2; }";
    let caller = "(struct xdp_md *ctx) { return g(ctx) + 1; }";
    for (source, flag, expected) in [
        (format!("int f{XDP}"), "-g", &[("f", Xdp)][..]),
        (format!("int f{XDP}"), "-g0", &[("f", Xdp)]),
        (format!("__noinline int g{XDP} int f{caller}"), "-g0", &[("f", Xdp)]),
        (format!(r#"int g{XDP} SEC("xdp") int f{XDP}"#), "-g", &[("f", Xdp)]),
        (format!(r#"SEC("one") int g{XDP} SEC("xdp") int f{XDP}"#), "-g", &[("g", Xdp), ("f", Xdp)]),
        (format!(r#"SEC("one") int g{untyped} SEC("xdp") int f{XDP}"#), "-g", &[("f", Xdp)]),
        (format!(r#"SEC("one") int f{untyped}"#), "-g", &[("f", Xdp)]),
        (format!(r#"SEC("socket1") int f{untyped}"#), "-g", &[]),
        (r#"SEC("ingress") int f(struct __sk_buff *skb) { return 0; }"#.to_owned(), "-g", &[("f", Tc)]),
        (r#"SEC("one") int f(struct bpf_sock *sk) { return 0; }"#.to_owned(), "-g", &[]),
    ] {
        let Some(object) = compile(&source, &[flag]) else { return };
        let programs = Object::parse(&object).unwrap().programs;
        assert_eq!(Vec::from_iter(programs.iter().map(|it| (&*it.name, it.kind))), expected, "{source}");
    }
}

#[test]
fn code_built_without_optimization_is_recognized() {
    assert!(corpus::all().iter().all(|entry| !entry.program().is_unoptimized()));
    for body in ["return bpf_get_prandom_u32();", "if (ctx->rx_queue_index) return 1; return 2;"] {
        for (level, cpu) in [("-O0", "v1"), ("-O0", "v3"), ("-O1", "v3")] {
            let source = format!(r#"SEC("xdp") int f(struct xdp_md *ctx) {{ {body} }}"#);
            let Some(object) = compile(&source, &[level, &format!("-mcpu={cpu}")]) else { return };
            assert_eq!(
                Object::parse(&object).unwrap().programs[0].is_unoptimized(),
                level == "-O0",
                "{body}"
            );
        }
    }
}

#[test]
fn read_only_data_is_fixed_unless_a_loader_may_set_it() {
    for (declaration, is_fixed) in [
        ("static const int table[] = {1, 2, 3, 9, 4};", true),
        ("static const volatile int table[] = {1, 2, 3, 9, 4};", false),
        ("const int table[] = {1, 2, 3, 9, 4};", false),
    ] {
        let source = format!(
            r#"{declaration} SEC("xdp") int f(struct xdp_md *ctx) {{
                int initialized[3] = {{1, 2, 3}};
                return table[ctx->rx_queue_index & 3] + bpf_csum_diff(0, 0, (void *)initialized, 12, 0);
            }}"#
        );
        let Some(object) = compile(&source, &[]) else { return };
        let maps = Object::parse(&object).unwrap().maps;
        assert_eq!(maps.iter().find(|def| def.name == ".rodata").unwrap().declaration.is_fixed, is_fixed);
    }
}
