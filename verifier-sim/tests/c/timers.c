/* Timers, which need a map with BTF. A program whose name starts with `bad` is refused. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct flow {
	__u64 packets;
	struct bpf_timer timer;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4);
	__type(key, __u32);
	__type(value, struct flow);
} flows SEC(".maps"), others SEC(".maps");

static int expire(void *map, __u32 *key, struct flow *flow)
{
	if (flow->packets)
		bpf_timer_set_callback(&flow->timer, expire);
	else
		bpf_map_delete_elem(map, key);
	return 0;
}

static int overrun(void *map, __u32 *key, struct flow *flow)
{
	flow->packets = key[1];
	return 0;
}

static int complain(void *map, __u32 *key, struct flow *flow)
{
	return 1;
}

#define PROGRAM(name, map, callback, more)                                       \
	SEC("xdp") int name(struct xdp_md *ctx)                                  \
	{                                                                        \
		struct flow *flow = bpf_map_lookup_elem(&flows, &(__u32){ 0 });  \
		if (!flow)                                                       \
			return XDP_PASS;                                         \
		bpf_timer_init(&flow->timer, &map, 1);                           \
		bpf_timer_set_callback(&flow->timer, callback);                  \
		bpf_timer_start(&flow->timer, 1000, 0);                          \
		more;                                                            \
		return XDP_PASS;                                                 \
	}

PROGRAM(good, flows, expire, flow->packets++)
PROGRAM(bad_map, others, expire, )
PROGRAM(bad_key, flows, overrun, )
PROGRAM(bad_result, flows, complain, )
PROGRAM(bad_access, flows, expire, *(__u32 *)&flow->timer = 0)

char LICENSE[] SEC("license") = "Dual MIT/GPL";
