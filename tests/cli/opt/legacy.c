/* Maps as aya-ebpf declares them, of which two are unused. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct definition {
	__u32 type, key_size, value_size, max_entries, flags, id, pinning;
};

struct definition first_unused SEC("maps") = { BPF_MAP_TYPE_RINGBUF, 0, 0, 4096 };
struct definition totals SEC("maps") = { BPF_MAP_TYPE_PERCPU_ARRAY, 4, 8, 2 };
struct definition second_unused SEC("maps") = { BPF_MAP_TYPE_HASH, 4, 4, 3 };
struct definition blocked SEC("maps") = { BPF_MAP_TYPE_HASH, 4, 4, 4 };

static __always_inline int count(__u32 key)
{
	__u64 *total = bpf_map_lookup_elem(&totals, &key);

	if (total)
		++*total;
	return bpf_map_lookup_elem(&blocked, &key) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int counts(struct xdp_md *ctx)
{
	return count(0);
}

SEC("xdp")
int counts_too(struct xdp_md *ctx)
{
	return count(1);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
