/* As with vmlinux.h, every access to a header or to the context is a CO-RE relocation. */
#include <linux/types.h>
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#pragma clang attribute pop
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

SEC("xdp")
int relocated(struct xdp_md *ctx)
{
	void *end = (void *)(long)ctx->data_end;
	struct ethhdr *eth = (void *)(long)ctx->data;
	struct ipv6hdr *ip6 = (void *)(eth + 1);
	struct iphdr *ip = (void *)(eth + 1);
	struct tcphdr *tcp;

	if ((void *)(ip6 + 1) > end || eth->h_dest[0] & 1)
		return XDP_PASS;
	if (eth->h_proto == bpf_htons(ETH_P_IPV6))
		return ip6->saddr.in6_u.u6_addr32[3] == ip6->daddr.in6_u.u6_addr32[3] ? XDP_DROP : XDP_PASS;
	tcp = (void *)ip + ip->ihl * 4;
	if ((void *)(tcp + 1) > end || ip->saddr == ip->daddr)
		return XDP_DROP;
	return tcp->syn && tcp->fin && tcp->doff % 3 ? XDP_DROP : XDP_PASS;
}
