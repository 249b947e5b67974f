/* Programs that check an access in a way that does not count. The test defines a macro with each one's name in
 * capitals as the C that the advice gives, which must then make the kernel load it. */
#include <linux/bpf.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

struct table {
	__u32 cursor;
	__u32 entries[24];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct table);
} tables SEC(".maps");

#define PROGRAM(name) SEC("xdp") int name(struct xdp_md *ctx)
#define PACKET(length)                                                                    \
	void *data = (void *)(long)ctx->data, *data_end = (void *)(long)ctx->data_end;    \
	if (data + (length) > data_end)                                                   \
		return XDP_PASS;
#define TABLE                                                                             \
	struct table *table = bpf_map_lookup_elem(&tables, &(__u32){ 0 });                \
	if (!table)                                                                       \
		return XDP_PASS;
#define BYTE(offset) ((__u8 *)data)[offset]
#define VERDICT(value) ((value) ? XDP_DROP : XDP_PASS)

PROGRAM(range_folded)
{
	PACKET(8) TABLE
	__u32 n = *(__u32 *)data;
	if (n >= 3 && n <= 20) {
#ifdef RANGE_FOLDED
		RANGE_FOLDED ((__u8 *)table)[i] = 1;
#else
		((__u8 *)table)[n] = 1;
#endif
	}
	return XDP_PASS;
}

PROGRAM(loaded_again)
{
	TABLE
	if (table->cursor >= 24)
		return XDP_PASS;
	bpf_get_prandom_u32();
	__u32 n = table->cursor;
#ifdef LOADED_AGAIN
	LOADED_AGAIN return VERDICT(table->entries[i]);
#endif
	return VERDICT(table->entries[n]);
}

PROGRAM(limit_too_high)
{
	PACKET(8) TABLE
	__u64 n = BYTE(3);
	if (n > 24)
		return XDP_PASS;
#ifdef LIMIT_TOO_HIGH
	LIMIT_TOO_HIGH return VERDICT(table->entries[i]);
#endif
	return VERDICT(table->entries[n]);
}

PROGRAM(signed_index)
{
	PACKET(8) TABLE
	int n = *(int *)data;
	if (n >= 24)
		return XDP_PASS;
#ifdef SIGNED_INDEX
	SIGNED_INDEX return VERDICT(table->entries[i]);
#endif
	return VERDICT(table->entries[n]);
}

PROGRAM(remainder_index)
{
	PACKET(8) TABLE
	__u32 n = *(__u32 *)data % 24;
	if (n >= 24)
		return XDP_PASS;
#ifdef REMAINDER_INDEX
	REMAINDER_INDEX
	return VERDICT(table->entries[i]);
#endif
	return VERDICT(table->entries[n]);
}

PROGRAM(stack_index)
{
	PACKET(8)
	volatile __u8 array[16] = { 1 };
	__u8 n = BYTE(1);
#ifdef STACK_INDEX
	STACK_INDEX return VERDICT(array[i]);
#endif
	return VERDICT(array[n]);
}

PROGRAM(mask_before_swap)
{
	PACKET(8)
	__u32 n = bpf_ntohs(*(__u16 *)data);
	n &= 0x3ff;
#ifdef MASK_BEFORE_SWAP
	MASK_BEFORE_SWAP __u8 *byte = data + i;
#else
	__u8 *byte = data + n;
#endif
	if ((void *)(byte + 1) > data_end)
		return XDP_PASS;
	return VERDICT(*byte);
}

PROGRAM(offset_over_65535)
{
	PACKET(8)
	__u64 n = *(__u16 *)data;
#ifdef OFFSET_OVER_65535
	OFFSET_OVER_65535 __u8 *byte = data + 8 + i;
#else
	__u8 *byte = data + 8 + n;
#endif
	if ((void *)(byte + 1) > data_end)
		return XDP_PASS;
	return VERDICT(*byte);
}

PROGRAM(length_less_one)
{
	PACKET(8)
	__u64 length = BYTE(2);
	if (!length)
		return XDP_PASS;
	__u64 n = length - 1;
#ifdef LENGTH_LESS_ONE
	LENGTH_LESS_ONE __u8 *byte = data + i;
#else
	__u8 *byte = data + n;
#endif
	if ((void *)(byte + 1) > data_end)
		return XDP_PASS;
	return VERDICT(*byte);
}

PROGRAM(last_byte)
{
	PACKET(8)
#ifdef LAST_BYTE
	LAST_BYTE __u8 *byte = data + i;
#else
	__u8 *byte = data + (data_end - data - 1);
#endif
	if ((void *)(byte + 1) > data_end)
		return XDP_PASS;
	return VERDICT(*byte);
}

PROGRAM(loop_to_checked_end)
{
	PACKET(8)
	__u32 length = BYTE(0) & 0x3c, sum = 0;
	if (data + length > data_end)
		return XDP_PASS;
#pragma nounroll
	for (__u32 at = 0; at < length; at++) {
		void *address = data + at;
#ifdef LOOP_TO_CHECKED_END
		LOOP_TO_CHECKED_END address = p;
#endif
		sum += *(__u8 *)address;
	}
	return VERDICT(sum == 7);
}

PROGRAM(length_compared)
{
	void *data = (void *)(long)ctx->data, *data_end = (void *)(long)ctx->data_end, *address = data + 12;
	if (data_end - data < 14)
		return XDP_PASS;
#ifdef LENGTH_COMPARED
	LENGTH_COMPARED address = p;
#endif
	return VERDICT(*(__u16 *)address);
}

PROGRAM(check_too_short)
{
	PACKET(13)
	void *address = data + 12;
#ifdef CHECK_TOO_SHORT
	CHECK_TOO_SHORT address = p;
#endif
	return VERDICT(*(__u16 *)address);
}

PROGRAM(metadata)
{
	void *address = (void *)(long)ctx->data_meta;
	if (address + 4 > (void *)(long)ctx->data_end)
		return XDP_PASS;
#ifdef METADATA
	METADATA address = p;
#endif
	return VERDICT(*(__u32 *)address);
}

PROGRAM(variable_size)
{
	PACKET(8)
	__u32 length = BYTE(0) & 0xfc, sum = 0;
	if (data + length > data_end)
		return XDP_PASS;
#ifdef VARIABLE_SIZE
	for (__u32 at = 0; at < length; at += 4) {
		void *address = data + at;
		VARIABLE_SIZE sum = bpf_csum_diff(0, 0, p, 4, sum);
	}
	return VERDICT(sum);
#endif
	return VERDICT(bpf_csum_diff(0, 0, data, length, sum));
}

PROGRAM(zero_size)
{
	PACKET(8)
	__u8 buffer[32];
	__u32 n = BYTE(0) & 31;
#ifdef ZERO_SIZE
	ZERO_SIZE return VERDICT(bpf_xdp_load_bytes(ctx, 0, buffer, i));
#endif
	return VERDICT(bpf_xdp_load_bytes(ctx, 0, buffer, n));
}

PROGRAM(unbounded_size)
{
	PACKET(8)
	__u8 buffer[32];
	__u32 n = data_end - data;
#ifdef UNBOUNDED_SIZE
	UNBOUNDED_SIZE return VERDICT(bpf_xdp_load_bytes(ctx, 0, buffer, i));
#endif
	return VERDICT(bpf_xdp_load_bytes(ctx, 0, buffer, n));
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
