/* A chain of tail calls, by a constant and by a byte of the packet. Index 3 is left for the user to name. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

int by_byte(struct xdp_md *ctx);
int bounce(struct xdp_md *ctx);

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, int (struct xdp_md *));
} first SEC(".maps") = { .values = { [0] = by_byte } };

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, int (struct xdp_md *));
} second SEC(".maps") = { .values = { [1] = bounce } };

SEC("xdp")
int entry(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &first, 0);
	return XDP_ABORTED;
}

SEC("xdp")
int by_byte(struct xdp_md *ctx)
{
	__u8 *data = (void *)(long)ctx->data;

	if ((void *)(data + 1) <= (void *)(long)ctx->data_end)
		bpf_tail_call(ctx, &second, data[0] & 7);
	return XDP_PASS;
}

SEC("xdp")
int bounce(struct xdp_md *ctx)
{
	return XDP_TX;
}

SEC("xdp")
int discard(struct xdp_md *ctx)
{
	return XDP_DROP;
}

char LICENSE[] SEC("license") = "GPL";
