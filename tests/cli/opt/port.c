/* A program as it is usually written for the host: it needs every change of `opt --port`. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct totals {
	__u64 packets;
	__u64 bytes;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__type(value, struct totals);
} totals SEC(".maps");

/* These two share their type. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, __u32);
	__type(value, __u32);
} spare SEC(".maps"), blocked SEC(".maps");

const volatile __u16 longest = 100;
const volatile struct {
	__u8 flag : 1;
	struct {
		__u8 unit;
		__u32 extra;
	} bytes;
} overhead;
const volatile __u8 verdicts[4] = { XDP_PASS, XDP_PASS, XDP_TX, XDP_DROP };
int unused_total;

static __noinline int count(__u32 verdict, __u64 bytes)
{
	struct totals *entry = bpf_map_lookup_elem(&totals, &verdict);

	bpf_printk("verdict %d", verdict);
	if (entry) {
		entry->packets++;
		entry->bytes += bytes;
	}
	return verdict;
}

SEC("xdp")
int for_the_host(struct xdp_md *ctx)
{
	__u8 *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	__u32 key, verdict;

	if (data + 14 > end)
		return XDP_DROP;
	key = data[1];
	verdict = end - data > longest || bpf_map_lookup_elem(&blocked, &key) ? XDP_DROP : verdicts[data[0] & 3];
	return count(verdict, end - data + overhead.bytes.extra);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
