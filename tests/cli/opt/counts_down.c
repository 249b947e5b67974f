/* Folding the displacement into the access leaves a pointer before the packet, which Linux 7.3 refuses. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

/* Adds one to a big-endian number, from its last byte. */
static __noinline void increment(__u8 *last)
{
#pragma nounroll
	for (long i = 0; i > -4; i--)
		if (++last[i])
			break;
}

SEC("xdp")
int prog(struct xdp_md *ctx)
{
	__u8 *p = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;

	if (p + 24 > end)
		return XDP_DROP;
	increment(p + 19);
	return XDP_PASS;
}
