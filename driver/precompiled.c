// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)
/*
 * Lets the nfp driver load microcode that was compiled elsewhere.
 *
 * `xdpfit jit --embed` puts an image at the start of a BPF program, as dead
 * code: the carrier. For such a program the functions at the end of this file
 * take the place of the driver's checks and its JIT. For any other they call
 * the driver's own. Kbuild routes the calls here, and docs/precompiled.md
 * gives the format.
 *
 * Nothing can tell whether an image does what its program does, and microcode
 * can reach host memory by DMA. So loading one is guarded as loading firmware
 * is. The other checks keep a damaged carrier from harming the driver, or from
 * branching out of its own code.
 */

#include <linux/capability.h>
#include <linux/crc32.h>
#include <linux/module.h>
#include <linux/security.h>

#include "../nfp_net.h"
#include "main.h"

static bool precompiled;
module_param(precompiled, bool, 0644);
MODULE_PARM_DESC(precompiled, "Load microcode that BPF programs carry, for callers with CAP_SYS_RAWIO (default: off)");

#define CARRIER_MAGIC		0x4950464e
#define CARRIER_VERSION		1
#define GUARD_INSNS		2
#define PADDING_WORDS		8
#define NOP			0x00f0000c0300ULL

/* An item is the operand of one 64-bit load. The header's come first, then each map's, then the words. */
enum { ITEM_SIZES, ITEM_NEEDS, ITEM_HEAD_LIMITS, HEADER_ITEMS };
enum { MAP_POINTER, MAP_SHAPE, MAP_LOADED, MAP_COUNTERS, MAP_SET, ITEMS_PER_MAP };

#define NEEDS_ADJUST_HEAD	BIT(0)
#define NEEDS_ADJUST_TAIL	BIT(1)
#define NEEDS_RANDOM		BIT(2)
#define NEEDS_QUEUE_SELECT	BIT(3)

/* These tags follow the driver's own, and are gone before it relocates the rest. */
enum { TAG_MAP_LOW = 9, TAG_MAP_HIGH = 10 };

#define INSN_BITS		GENMASK_ULL(44, 0)
/* Bits 39:35 tell the formats that can branch from each other, and from the rest. */
#define FORMAT			GENMASK_ULL(39, 35)
enum { FORMAT_BR_BYTE = 0x19, FORMAT_BR_BIT, FORMAT_BR, FORMAT_CTX_ARB, FORMAT_JUMP, FORMAT_IMMED };
/* What `immed` has in its option bits when it is plain, and when it is `immed_w1`. */
#define IMMED_OPTIONS		(OP_IMMED_WIDTH | OP_IMMED_INV | OP_IMMED_SHIFT | BIT_ULL(32) | BIT_ULL(40))
#define IMMED_PLAIN		0
#define IMMED_HIGH_HALF		(BIT_ULL(30) | BIT_ULL(34))

struct carried_map {
	struct bpf_map *map;
	bool has_high_half;
};

struct carrier {
	struct nfp_prog *prog;
	unsigned int max_words, max_stack;

	u64 *items;
	unsigned int item_count;
	struct carried_map maps[MAX_USED_MAPS];
	unsigned int map_count;
	u64 *words;
	unsigned int word_count;
	unsigned int stack_bytes;

	char refusal[160];
};

#define refuse(carrier, error, ...) \
	(snprintf((carrier)->refusal, sizeof((carrier)->refusal), __VA_ARGS__), (error))

/* One of the four 16-bit fields of an item. */
static unsigned int field(u64 item, int index)
{
	return (u16)(item >> 16 * index);
}

static u64 *map_items(struct carrier *c, unsigned int index)
{
	return c->items + HEADER_ITEMS + index * ITEMS_PER_MAP;
}

/* The driver's copy of the instructions is older than the removal of dead code, so it has the carrier. */
static bool has_carrier(struct nfp_prog *prog)
{
	struct nfp_insn_meta *first = nfp_prog_first_meta(prog);
	struct bpf_insn *set = &first->insn, *test;

	if (prog->n_insns <= GUARD_INSNS)
		return false;
	test = &nfp_meta_next(first)->insn;
	return set->code == (BPF_ALU64 | BPF_MOV | BPF_K) && set->dst_reg == BPF_REG_0 && set->imm == CARRIER_MAGIC &&
	       test->code == (BPF_JMP | BPF_JEQ | BPF_K) && test->dst_reg == BPF_REG_0 && test->imm == CARRIER_MAGIC;
}

static int check_permission(struct carrier *c)
{
	if (!READ_ONCE(precompiled))
		return refuse(c, -EOPNOTSUPP, "loading them is off; the module parameter nfp.precompiled=1 turns it on");
	if (!capable(CAP_SYS_RAWIO))
		return refuse(c, -EPERM, "loading one takes CAP_SYS_RAWIO");
	if (security_locked_down(LOCKDOWN_PCI_ACCESS))
		return refuse(c, -EPERM, "none is loaded under kernel lockdown");
	return 0;
}

/* Whether the verifier has put the address of a map in this load. No other number is ever taken for one. */
static bool loads_map(const struct bpf_insn *insn)
{
	return insn->src_reg == BPF_PSEUDO_MAP_FD || insn->src_reg == BPF_PSEUDO_MAP_IDX;
}

static int read_items(struct carrier *c)
{
	struct nfp_insn_meta *meta = nfp_meta_next(nfp_prog_first_meta(c->prog));
	int slots = meta->insn.off;

	if (slots < 2 * HEADER_ITEMS || slots % 2 || slots >= c->prog->n_insns - GUARD_INSNS)
		return refuse(c, -EINVAL, "the carrier's length of %d instructions is impossible", slots);
	c->item_count = slots / 2;
	c->items = kvcalloc(c->item_count, sizeof(*c->items), GFP_KERNEL);
	if (!c->items)
		return refuse(c, -ENOMEM, "out of memory");

	for (unsigned int i = 0; i < c->item_count; i++) {
		bool may_be_map = c->map_count < MAX_USED_MAPS && c->items + i == map_items(c, c->map_count);
		struct nfp_insn_meta *low = nfp_meta_next(meta);
		u64 value;

		meta = nfp_meta_next(low);
		value = (u64)(u32)meta->insn.imm << 32 | (u32)low->insn.imm;
		if (low->insn.code != (BPF_LD | BPF_IMM | BPF_DW) || low->insn.dst_reg != BPF_REG_0)
			return refuse(c, -EINVAL, "item %u is not a 64-bit load into r0", i);
		if (!low->insn.src_reg)
			c->items[i] = value;
		else if (may_be_map && loads_map(&low->insn))
			c->maps[c->map_count++].map = (struct bpf_map *)(unsigned long)value;
		else
			return refuse(c, -EINVAL, "item %u is out of place", i);
	}
	return 0;
}

static u32 checksum(struct carrier *c)
{
	u32 crc = ~0;

	for (unsigned int i = 0; i < c->item_count; i++) {
		__le64 item = cpu_to_le64(i == ITEM_NEEDS ? lower_32_bits(c->items[i]) : c->items[i]);

		crc = crc32_le(crc, (u8 *)&item, sizeof(item));
	}
	return ~crc;
}

static int check_header(struct carrier *c)
{
	u64 sizes = c->items[ITEM_SIZES];

	if (field(sizes, 0) != CARRIER_VERSION)
		return refuse(c, -EOPNOTSUPP, "the carrier has version %u, and this driver reads version %u",
			      field(sizes, 0), CARRIER_VERSION);
	c->word_count = field(sizes, 1);
	c->stack_bytes = field(sizes, 3);
	if (field(sizes, 2) != c->map_count ||
	    c->item_count != HEADER_ITEMS + c->map_count * ITEMS_PER_MAP + c->word_count)
		return refuse(c, -EINVAL, "the carrier's length is not what its header says");
	if (upper_32_bits(c->items[ITEM_NEEDS]) != checksum(c))
		return refuse(c, -EINVAL, "the carrier's checksum is wrong");
	if (c->word_count > c->max_words)
		return refuse(c, -EOPNOTSUPP, "it has %u words, and the code store holds %u", c->word_count, c->max_words);
	if (c->stack_bytes > c->max_stack)
		return refuse(c, -EOPNOTSUPP, "it needs %u bytes of stack, and the firmware has %u", c->stack_bytes, c->max_stack);
	c->words = map_items(c, c->map_count);
	return 0;
}

static int check_firmware(struct carrier *c)
{
	const struct nfp_app_bpf *firmware = c->prog->bpf;
	const struct nfp_bpf_cap_adjust_head *head = &firmware->adjust_head;
	u32 needs = lower_32_bits(c->items[ITEM_NEEDS]), offers = 0;
	u64 limits = c->items[ITEM_HEAD_LIMITS];

	offers |= head->off_max && head->flags & NFP_BPF_ADJUST_HEAD_NO_META ? NEEDS_ADJUST_HEAD : 0;
	offers |= firmware->adjust_tail ? NEEDS_ADJUST_TAIL : 0;
	offers |= firmware->pseudo_random ? NEEDS_RANDOM : 0;
	offers |= firmware->queue_select ? NEEDS_QUEUE_SELECT : 0;
	if (needs & ~offers)
		return refuse(c, -EOPNOTSUPP, "it needs capabilities %#x, and the firmware offers %#x", needs, offers);
	if (needs & NEEDS_ADJUST_HEAD &&
	    (field(limits, 0) != head->off_min || field(limits, 1) != head->off_max ||
	     field(limits, 2) != head->guaranteed_sub || field(limits, 3) != head->guaranteed_add))
		return refuse(c, -EOPNOTSUPP,
			      "compile it for this firmware's adjust_head: min_offset %d, max_offset %d, guaranteed_grow %d, guaranteed_shrink %d",
			      head->off_min, head->off_max, head->guaranteed_sub, head->guaranteed_add);
	return 0;
}

/* What the driver knows of a map on the card; NULL for a perf event array. The verifier has refused any other. */
static struct nfp_bpf_map *table_of(struct bpf_map *map)
{
	return bpf_map_offload_neutral(map) ? NULL : map_to_offmap(map)->dev_priv;
}

static unsigned int value_words(struct bpf_map *map)
{
	return table_of(map) ? DIV_ROUND_UP(map->value_size, 4) : 0;
}

/* Counters are kept byte-reversed, so no program may load one, and nothing may have set it. */
static bool counter_clashes(const u64 *items, struct nfp_bpf_map_word known, unsigned int word)
{
	bool counts = items[MAP_COUNTERS] & BIT_ULL(word) || known.type == NFP_MAP_USE_ATOMIC_CNT;
	bool loads = items[MAP_LOADED] & BIT_ULL(word) || known.type == NFP_MAP_USE_READ;
	bool was_set = known.non_zero_update && known.type != NFP_MAP_USE_ATOMIC_CNT;

	return counts && (loads || was_set || items[MAP_SET] & BIT_ULL(word));
}

static int check_map(struct carrier *c, unsigned int index)
{
	struct bpf_map *map = c->maps[index].map;
	unsigned int words = value_words(map);
	const u64 *items = map_items(c, index);
	u64 shape = items[MAP_SHAPE];

	for (unsigned int other = 0; other < index; other++)
		if (c->maps[other].map == map)
			return refuse(c, -EINVAL, "map %u is listed twice", index);
	if (field(shape, 0) != map->map_type || field(shape, 1) != map->key_size || field(shape, 2) != map->value_size)
		return refuse(c, -EINVAL, "map %u has another type or size than it was compiled for", index);
	if (words > BITS_PER_TYPE(u64) || fls64(items[MAP_LOADED] | items[MAP_COUNTERS] | items[MAP_SET]) > words)
		return refuse(c, -EINVAL, "map %u is said to be used past the end of its values", index);
	for (unsigned int word = 0; word < words; word++)
		if (counter_clashes(items, table_of(map)->use_map[word], word))
			return refuse(c, -EOPNOTSUPP, "map %u: the word at byte %u is a counter, and is also loaded or set",
				      index, 4 * word);
	return 0;
}

/* Tells the driver which words to reverse for the host, and what later programs may not do. */
static void record_map_use(struct carrier *c, unsigned int index)
{
	struct bpf_map *map = c->maps[index].map;
	const u64 *items = map_items(c, index);

	for (unsigned int word = 0; word < value_words(map); word++) {
		struct nfp_bpf_map_word *known = &table_of(map)->use_map[word];

		if (items[MAP_LOADED] & BIT_ULL(word))
			known->type = NFP_MAP_USE_READ;
		if (items[MAP_COUNTERS] & BIT_ULL(word))
			known->type = NFP_MAP_USE_ATOMIC_CNT;
		if (items[MAP_SET] & BIT_ULL(word))
			known->non_zero_update = 1;
	}
}

static bool is_branch(u64 word)
{
	unsigned int format = FIELD_GET(FORMAT, word);

	return format == FORMAT_BR || format == FORMAT_BR_BIT || format == FORMAT_BR_BYTE;
}

static bool is_constant_field(unsigned int operand)
{
	return (operand & UR_REG_IMM) == UR_REG_IMM;
}

/* Whether this is an `immed` with these options, and with its low byte in exactly one operand field. */
static bool is_immed(u64 word, u64 options)
{
	return FIELD_GET(FORMAT, word) == FORMAT_IMMED && (word & IMMED_OPTIONS) == options &&
	       is_constant_field(FIELD_GET(OP_IMMED_A_SRC, word)) != is_constant_field(FIELD_GET(OP_IMMED_B_SRC, word));
}

/* Whether this is a jump to a register and no more. A jump with a base would need a relocation. */
static bool is_return(u64 word)
{
	return (word & OP_BR_ALU_BASE_MASK) == OP_BR_ALU_BASE && !(word & OP_BR_ALU_IMM_HI) &&
	       (FIELD_GET(OP_BR_ALU_A_SRC, word) == UR_REG_IMM) != (FIELD_GET(OP_BR_ALU_B_SRC, word) == UR_REG_IMM);
}

/* The driver's own accessors take only a plain `immed`. */
static u16 immed_value(u64 word)
{
	return immed_get_value(word & ~IMMED_OPTIONS);
}

static u64 with_immed_value(u64 word, u16 value)
{
	u64 plain = word & ~IMMED_OPTIONS;

	immed_set_value(&plain, value);
	return plain | (word & IMMED_OPTIONS);
}

static bool has_helper(const struct nfp_app_bpf *firmware, int number)
{
	return (number == BPF_FUNC_map_lookup_elem && firmware->helpers.map_lookup) ||
	       (number == BPF_FUNC_map_update_elem && firmware->helpers.map_update) ||
	       (number == BPF_FUNC_map_delete_elem && firmware->helpers.map_delete) ||
	       (number == BPF_FUNC_perf_event_output && firmware->helpers.perf_event_output);
}

static bool tag_suits(u64 word)
{
	unsigned int format = FIELD_GET(FORMAT, word);

	switch (FIELD_GET(OP_RELO_TYPE, word)) {
	case RELO_NONE:
		return !is_branch(word) && format != FORMAT_CTX_ARB && (format != FORMAT_JUMP || is_return(word));
	case RELO_BR_REL:
	case RELO_BR_NEXT_PKT:
	case RELO_BR_HELPER:
		return is_branch(word);
	case RELO_IMMED_REL:
	case TAG_MAP_LOW:
		return is_immed(word, IMMED_PLAIN);
	case TAG_MAP_HIGH:
		return is_immed(word, IMMED_HIGH_HALF);
	default:
		return false;
	}
}

/* Returns what is wrong with a word of the code, or NULL. */
static const char *check_word(struct carrier *c, u64 word)
{
	unsigned int length = c->word_count - PADDING_WORDS;

	if (word & ~(INSN_BITS | OP_RELO_TYPE))
		return "has bits that belong to no instruction";
	if (!tag_suits(word))
		return "has a tag that does not suit it";

	switch (FIELD_GET(OP_RELO_TYPE, word)) {
	case RELO_BR_REL:
		return br_get_offset(word) < length ? NULL : "branches outside the image";
	case RELO_IMMED_REL:
		return immed_value(word) < length ? NULL : "loads an address outside the image";
	case RELO_BR_HELPER:
		return has_helper(c->prog->bpf, br_get_offset(word) - BR_OFF_RELO) ? NULL : "calls a helper that the firmware lacks";
	case TAG_MAP_LOW:
	case TAG_MAP_HIGH:
		return immed_value(word) < c->map_count ? NULL : "names a map that is not listed";
	default:
		return NULL;
	}
}

/* The last branch must be unconditional and have only its defer slots after it, or the code could run off its end. */
static bool ends_in_jump(struct carrier *c)
{
	unsigned int length = c->word_count - PADDING_WORDS;

	for (unsigned int slots = 0; slots < min(length, 4U); slots++) {
		u64 word = c->words[length - 1 - slots];
		bool is_jump = FIELD_GET(FORMAT, word) == FORMAT_BR && FIELD_GET(OP_BR_MASK, word) == BR_UNC;

		if ((is_jump || is_return(word)) && FIELD_GET(OP_BR_DEFBR, word) == slots)
			return true;
	}
	return false;
}

static int check_words(struct carrier *c)
{
	if (c->word_count <= PADDING_WORDS)
		return refuse(c, -EINVAL, "it has no code");
	for (unsigned int i = 0; i < c->word_count; i++) {
		const char *problem;

		if (i < c->word_count - PADDING_WORDS)
			problem = check_word(c, c->words[i]);
		else
			problem = c->words[i] == NOP ? NULL : "is not padding";
		if (problem)
			return refuse(c, -EINVAL, "word %u %s", i, problem);
		if (FIELD_GET(OP_RELO_TYPE, c->words[i]) == TAG_MAP_HIGH)
			c->maps[immed_value(c->words[i])].has_high_half = true;
	}
	return ends_in_jump(c) ? 0 : refuse(c, -EINVAL, "its code runs on into the padding");
}

static int fill_in_map_ids(struct carrier *c)
{
	for (unsigned int i = 0; i < c->word_count; i++) {
		unsigned int tag = FIELD_GET(OP_RELO_TYPE, c->words[i]);
		struct carried_map *named;
		u32 id;

		if (tag != TAG_MAP_LOW && tag != TAG_MAP_HIGH)
			continue;
		named = &c->maps[immed_value(c->words[i])];
		id = table_of(named->map) ? table_of(named->map)->tid : named->map->id;
		if (id > U16_MAX && !named->has_high_half)
			return refuse(c, -EOPNOTSUPP, "word %u has no room for the map id %u", i, id);
		c->words[i] = with_immed_value(c->words[i] & INSN_BITS, tag == TAG_MAP_HIGH ? id >> 16 : id);
	}
	return 0;
}

/* Reads and checks a carrier, and changes nothing outside it. */
static int read_carrier(struct carrier *c)
{
	int err = check_permission(c) ?: read_items(c) ?: check_header(c) ?: check_firmware(c);

	for (unsigned int i = 0; !err && i < c->map_count; i++)
		err = check_map(c, i);
	return err ?: check_words(c) ?: fill_in_map_ids(c);
}

static struct carrier *new_carrier(struct nfp_prog *prog, unsigned int max_words, unsigned int max_stack)
{
	struct carrier *c = kzalloc(sizeof(*c), GFP_KERNEL);

	if (c) {
		c->prog = prog;
		c->max_words = max_words;
		c->max_stack = max_stack;
	}
	return c;
}

static void free_carrier(struct carrier *c)
{
	kvfree(c->items);
	kfree(c);
}

/* What bpf/offload.c calls in place of the functions whose names these end in. */

void precompiled_nfp_bpf_jit_prepare(struct nfp_prog *prog);
int precompiled_nfp_verify_insn(struct bpf_verifier_env *env, int insn_idx, int prev_insn_idx);
int precompiled_nfp_bpf_finalize(struct bpf_verifier_env *env);
int precompiled_nfp_bpf_opt_replace_insn(struct bpf_verifier_env *env, u32 off, struct bpf_insn *insn);
int precompiled_nfp_bpf_opt_remove_insns(struct bpf_verifier_env *env, u32 off, u32 cnt);
int precompiled_nfp_bpf_jit(struct nfp_prog *prog);

static struct nfp_prog *program_of(struct bpf_verifier_env *env)
{
	return env->prog->aux->offload->dev_priv;
}

void precompiled_nfp_bpf_jit_prepare(struct nfp_prog *prog)
{
	if (!has_carrier(prog))
		nfp_bpf_jit_prepare(prog);
}

/* The kernel still verifies the body, and learns from it how far into a packet the image reaches. */
int precompiled_nfp_verify_insn(struct bpf_verifier_env *env, int insn_idx, int prev_insn_idx)
{
	return has_carrier(program_of(env)) ? 0 : nfp_verify_insn(env, insn_idx, prev_insn_idx);
}

int precompiled_nfp_bpf_opt_replace_insn(struct bpf_verifier_env *env, u32 off, struct bpf_insn *insn)
{
	return has_carrier(program_of(env)) ? 0 : nfp_bpf_opt_replace_insn(env, off, insn);
}

int precompiled_nfp_bpf_opt_remove_insns(struct bpf_verifier_env *env, u32 off, u32 cnt)
{
	return has_carrier(program_of(env)) ? 0 : nfp_bpf_opt_remove_insns(env, off, cnt);
}

/* The last step that has the verifier's log, so a refusal is made here. */
int precompiled_nfp_bpf_finalize(struct bpf_verifier_env *env)
{
	struct nfp_net *nn = netdev_priv(env->prog->aux->offload->netdev);
	struct carrier *c;
	int err;

	if (!has_carrier(program_of(env)))
		return nfp_bpf_finalize(env);
	c = new_carrier(program_of(env), nn_readw(nn, NFP_NET_CFG_BPF_MAX_LEN), nn_readb(nn, NFP_NET_CFG_BPF_STACK_SZ) * 64);
	if (!c)
		return -ENOMEM;
	err = read_carrier(c);
	if (err)
		bpf_verifier_log_write(env, "[nfp] precompiled image refused: %s\n", c->refusal);
	free_carrier(c);
	return err;
}

/* Reads the carrier again, so that no image gets in by a way that has missed the step above. */
int precompiled_nfp_bpf_jit(struct nfp_prog *prog)
{
	struct carrier *c;
	int err;

	if (!has_carrier(prog))
		return nfp_bpf_jit(prog);
	/* The driver checks the stack once more when it attaches the program. */
	c = new_carrier(prog, prog->__prog_alloc_len / sizeof(u64), U16_MAX);
	if (!c)
		return -ENOMEM;
	err = read_carrier(c);
	if (err) {
		pr_warn_ratelimited("nfp: precompiled image refused: %s\n", c->refusal);
	} else {
		for (unsigned int i = 0; i < c->map_count; i++)
			record_map_use(c, i);
		memcpy(prog->prog, c->words, c->word_count * sizeof(u64));
		prog->prog_len = c->word_count;
		prog->stack_size = c->stack_bytes;
	}
	free_carrier(c);
	return err;
}
