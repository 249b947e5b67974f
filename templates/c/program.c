// Drops IPv4 packets from blocked sources, and syslog messages that hold a terminal's escape character.

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define SYSLOG 514
#define ESCAPE 0x1b
#define FRAGMENT_OFFSET 0x1fff

// How much of a message is searched. The verifier needs a constant bound on every loop.
#define MAX_SEARCH 256

struct source {
	__be32 address;
};

// A card has no per-CPU maps, and lets a program only add to a value.
struct counters {
	__u64 passed;
	__u64 dropped;
};

// Only the keys matter.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1024);
	__type(key, struct source);
	__type(value, __u32);
} blocked SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct counters);
} counters SEC(".maps");

static __always_inline bool has_escape(const __u8 *byte, const void *end)
{
#pragma clang loop unroll(disable)
	for (int i = 0; i < MAX_SEARCH; i++, byte++) {
		// Keeps clang from turning the bounds check into one that the verifier cannot follow.
		asm volatile("" : "+r"(byte));
		if ((const void *)(byte + 1) > end)
			return false;
		if (*byte == ESCAPE)
			return true;
	}
	return false;
}

static __always_inline bool is_unwanted(const void *start, const void *end)
{
	const struct ethhdr *ethernet = start;
	const struct iphdr *ip = (const void *)(ethernet + 1);
	if ((const void *)(ip + 1) > end || ethernet->h_proto != bpf_htons(ETH_P_IP))
		return false;

	struct source source = { .address = ip->saddr };
	if (bpf_map_lookup_elem(&blocked, &source))
		return true;
	if (ip->protocol != IPPROTO_UDP || ip->ihl < 5 || ip->frag_off & bpf_htons(FRAGMENT_OFFSET))
		return false;

	const struct udphdr *udp = (const void *)ip + ip->ihl * 4;
	if ((const void *)(udp + 1) > end)
		return false;
	return udp->dest == bpf_htons(SYSLOG) && has_escape((const __u8 *)(udp + 1), end);
}

SEC("xdp")
int xdp_my_project(struct xdp_md *context)
{
	bool is_dropped = is_unwanted((void *)(long)context->data, (void *)(long)context->data_end);
	__u32 first = 0;
	struct counters *totals = bpf_map_lookup_elem(&counters, &first);
	if (!totals)
		return XDP_PASS;
	if (is_dropped) {
		__sync_fetch_and_add(&totals->dropped, 1);
		return XDP_DROP;
	}
	__sync_fetch_and_add(&totals->passed, 1);
	return XDP_PASS;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
