/* A table on the stack. LLVM builds its initializer into the code, and leaves a copy in `.rodata.cst16`. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

SEC("xdp")
int from_a_table(struct xdp_md *ctx)
{
	__u8 *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	__u32 verdicts[4] = { XDP_DROP, XDP_PASS, XDP_TX, XDP_PASS };

	if (data + 14 > end)
		return XDP_DROP;
	verdicts[data[1] & 3] = XDP_ABORTED;
	return verdicts[data[0] >> 2 & 3];
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
