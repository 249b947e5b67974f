/* Clang leaves a copy of an initializer in .rodata, which no code uses. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4);
	__type(key, __u32[3]);
	__type(value, __u32);
} rules SEC(".maps");

SEC("xdp")
int prog(struct xdp_md *ctx)
{
	__u32 key[3] = { 1, 2, 3 }; /* Clang stores these as immediates, and also leaves a copy in .rodata. */

	return bpf_map_lookup_elem(&rules, key) ? XDP_DROP : XDP_PASS;
}
