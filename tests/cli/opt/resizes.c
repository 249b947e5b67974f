/* Changes of length by amounts that the verifier cannot bound, or by more than the card has room for. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define LENGTH_OF_WANTED(ctx)                                                \
	({                                                                   \
		__u8 *data = (void *)(long)ctx->data;                        \
		__u8 *end = (void *)(long)ctx->data_end;                     \
		if (data + 20 > end || data[0] != 7 || data[19] == data[1])  \
			return XDP_DROP;                                     \
		(int)(end - data);                                           \
	})

SEC("xdp")
int fits(struct xdp_md *ctx)
{
	return bpf_xdp_adjust_tail(ctx, 98 - LENGTH_OF_WANTED(ctx)) ? XDP_DROP : XDP_TX;
}

SEC("xdp")
int trims(struct xdp_md *ctx)
{
	int length = LENGTH_OF_WANTED(ctx);

	return length > 98 && bpf_xdp_adjust_tail(ctx, 98 - length) ? XDP_DROP : XDP_TX;
}

SEC("xdp")
int wraps_twice(struct xdp_md *ctx)
{
	LENGTH_OF_WANTED(ctx);
	return bpf_xdp_adjust_head(ctx, -48) || bpf_xdp_adjust_head(ctx, -48) ? XDP_DROP : XDP_TX;
}

SEC("xdp")
int unwraps(struct xdp_md *ctx)
{
	LENGTH_OF_WANTED(ctx);
	return bpf_xdp_adjust_head(ctx, 120) ? XDP_DROP : XDP_TX;
}

char LICENSE[] SEC("license") = "GPL";
