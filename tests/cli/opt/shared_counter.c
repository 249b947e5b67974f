/* One program counts in a field that the other reads, which the driver refuses of the second. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} seen SEC(".maps");

SEC("xdp")
int count(struct xdp_md *ctx)
{
	__u64 *n = bpf_map_lookup_elem(&seen, &(__u32){0});

	if (n)
		*n += 1;
	return XDP_PASS;
}

SEC("xdp")
int limit(struct xdp_md *ctx)
{
	__u64 *n = bpf_map_lookup_elem(&seen, &(__u32){0});

	return n && *n > 5 ? XDP_DROP : XDP_PASS;
}

char LICENSE[] SEC("license") = "GPL";
