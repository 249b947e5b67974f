/* Programs that share a section, a map and functions, of which one cannot be offloaded. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 8);
	__type(key, __u32);
	__type(value, __u64);
} first SEC(".maps"), second SEC(".maps");

static __noinline __u32 bucket(__u32 value, __u32 buckets)
{
	return value % buckets;
}

static __noinline int count(__u32 value, __u32 buckets)
{
	__u32 key = bucket(value * 3 + 1, buckets), other = key ^ 1;
	__u64 *counter = bpf_map_lookup_elem(&second, &key);

	if (counter)
		__sync_fetch_and_add(counter, value);
	counter = bpf_map_lookup_elem(&first, &other);
	if (counter)
		__sync_fetch_and_add(counter, 1);
	return key;
}

__noinline int is_odd(int value)
{
	return value % 2 != 0;
}

#define BYTES(ctx)						\
	__u8 *data = (void *)(long)ctx->data;			\
	if (data + 14 > (__u8 *)(long)ctx->data_end)		\
		return 2;

SEC("xdp")
int by_seven(struct xdp_md *ctx)
{
	BYTES(ctx);
	data[2] = count(data[0], 7) + count(data[1], 7) + count(data[3], 7);
	return is_odd(data[4]) ? XDP_TX : XDP_PASS;
}

SEC("xdp")
int by_five(struct xdp_md *ctx)
{
	BYTES(ctx);
	data[2] = count(data[0], 5) + count(data[1], 5) + count(data[3], 5);
	return XDP_PASS;
}

SEC("tc")
int by_queue(struct __sk_buff *skb)
{
	BYTES(skb);
	return is_odd(count(data[0], skb->queue_mapping + 3)) ? 2 : -1;
}

SEC("socket")
int other_hook(struct __sk_buff *skb)
{
	return count(skb->len, 2);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
