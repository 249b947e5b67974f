/* Every run first looks up an LRU map, only to log the result. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 16);
	__type(key, __u32);
	__type(value, __u64);
} recent SEC(".maps");

SEC("xdp")
int lru_in_printk(struct xdp_md *ctx)
{
	void *data_end = (void *)(long)ctx->data_end;
	void *data = (void *)(long)ctx->data;
	__u32 key = 0, *word = data;

	bpf_printk("known: %d", bpf_map_lookup_elem(&recent, &key) != 0);
	if ((void *)(word + 1) > data_end)
		return XDP_PASS;
	return *word % 7 ? XDP_PASS : XDP_DROP;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
