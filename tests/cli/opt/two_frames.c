/* One load reaches either the function's own frame or its caller's. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

static __noinline __u32 pick(__u8 *outer, __u32 c)
{
	__u8 own[4] __attribute__((aligned(4))) = { c, c >> 1, c >> 2, c >> 3 };
	__u8 *from = c & 1 ? outer + 1 : own + 2;

	asm volatile("" : "+r"(from)); /* Clang makes this choice of pointers by itself in larger programs. */
	return *from;
}

SEC("xdp")
int prog(struct xdp_md *ctx)
{
	__u8 *p = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	__u8 bytes[4] __attribute__((aligned(4)));

	if (p + 14 > end)
		return XDP_DROP;
	__builtin_memcpy(bytes, p, 4);
	p[8] = pick(bytes, p[9]);
	return XDP_PASS;
}
