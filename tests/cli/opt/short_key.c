/* The open firmware's lookup overwrites the two bytes after a key of six, which the program still needs. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 256);
	__type(key, __u8[6]);
	__type(value, __u32);
} blocked SEC(".maps");

SEC("xdp")
int prog(struct xdp_md *ctx)
{
	__u8 *p = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	struct { __u8 dst[6], src[6]; } __attribute__((aligned(4))) h;

	if (p + 14 > end)
		return XDP_DROP;
	__builtin_memcpy(&h, p, 12);
	if (bpf_map_lookup_elem(&blocked, h.dst))
		return XDP_DROP;
	__builtin_memcpy(p, h.src, 6);
	__builtin_memcpy(p + 6, h.dst, 6);
	return XDP_TX;
}
