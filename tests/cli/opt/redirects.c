/* Programs that redirect: after real work, at once, and back to where the packet came from. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct port {
	__u32 ifindex;
	__u32 is_blocked;
	__u64 forwarded;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__type(value, struct port);
} ports SEC(".maps");

SEC("xdp")
int forward(struct xdp_md *ctx)
{
	__u8 *data = (void *)(long)ctx->data;
	struct port *port;
	int verdict;
	__u32 key;

	if ((void *)(data + 2) > (void *)(long)ctx->data_end)
		return XDP_DROP;
	key = data[0] & 7;
	port = bpf_map_lookup_elem(&ports, &key);
	if (!port || port->is_blocked)
		return XDP_DROP;
	verdict = bpf_redirect(port->ifindex, 0);
	__sync_fetch_and_add(&port->forwarded, 1);
	data[1]--;
	return verdict;
}

SEC("xdp")
int at_once(struct xdp_md *ctx)
{
	return bpf_redirect(2, 0);
}

SEC("xdp")
int reflect(struct xdp_md *ctx)
{
	return bpf_redirect(ctx->ingress_ifindex, 0);
}

char LICENSE[] SEC("license") = "GPL";
