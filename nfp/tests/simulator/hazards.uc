=== the stack in the third instruction
nop
nop
immed[*l$index0, 0]
=== an index two cycles after its write
local_csr_wr[ActLMAddr3, gprA_22]
nop
nop
immed[*l$index3, 0]
=== a taken branch covers the latency
local_csr_wr[ActLMAddr3, gprA_22]
br[use#]
use#: immed[*l$index3, 0]
=== a hazard on a path that this packet does not take
local_csr_wr[ActLMAddr3, gprA_22]
br_bclr[gprA_22, 0, use#]
use#: immed[*l$index3, 0]
=== a hazard carried round a loop
local_csr_wr[ActLMAddr3, gprA_22]
settle()
again#: immed[*l$index3, 0]
br[again#], defer[2]
nop
local_csr_wr[ActLMAddr3, gprA_22]
=== the key's index written in a call's defer slot
br[firmware_lookup#], defer[1]
local_csr_wr[ActLMAddr0, gprA_22]
=== an indirect shift after immed
immed[gprA_1, 1]
alu_shf[gprA_1, --, B, gprA_1, <<indirect]
=== an indirect shift at the target of a branch
br[shift#], defer[1]
alu[--, gprA_22, OR, 0]
shift#: alu_shf[gprA_12, --, B, 1, <<indirect]
=== falling out of a defer slot is adjacent
br_bset[gprA_22, 0, end#], defer[1]
alu[--, 3, OR, gprB_22]
alu_shf[gprA_12, --, B, 1, <<indirect]
=== indirect_ref after a swap
mem[read32, $0, PACKET, 0, 1], ctx_swap[sig1], defer[1]
immed[--, 0x80]
mem[read32, $0, PACKET, 0, 1], indirect_ref, ctx_swap[sig1]
=== local_csr_rd without its immed
local_csr_rd[PseudoRndNum]
alu[gprA_1, --, B, 0]
=== a multiplication that skips a step
mul_step[gprA_1, 3], start
mul_step[gprA_1, 3], 16x16_step1
mul_step[gprA_1, --], 16x16_last
=== crc twice running
crc_be[crc_32, --, gprB_1]
crc_be[crc_32, --, gprB_1]
=== a branch in a defer slot
br[end#], defer[1]
br[end#]
=== a command in a defer slot
br[end#], defer[1]
mem[read32, $0, PACKET, 0, 1], ctx_swap[sig1]
=== defer slots that run into the padding
br[firmware_done#], defer[2]
immed[gprA_0, 0x110000]
=== a read used in its own defer slot
mem[read32, $0, PACKET, 0, 2], ctx_swap[sig1], defer[1]
alu[gprA_1, --, B, $1]
=== a read used before its signal, with an overridden count
immed[--, 0x980]
mem[read32, $0, PACKET, 0, 1], indirect_ref, sig_done[sig1]
alu[gprA_1, --, B, $9]
ctx_arb[sig1]
=== a read used after its signal
mem[read32, $0, PACKET, 0, 1], sig_done[sig1]
ctx_arb[sig1]
alu[gprA_12, --, B, $0]
=== a read used after polling
mem[read32, $0, PACKET, 0, 1], sig_done[sig1]
poll#: br_!signal[sig1, poll#]
alu[gprA_12, --, B, $0]
=== a write's register reused before its signal
immed[$0, 0]
mem[write32, $0, PACKET, 0, 1], sig_done[sig1]
immed[$0, 1]
ctx_arb[sig1]
=== one signal for two commands
mem[read32, $0, PACKET, 0, 1], sig_done[sig1]
mem[read32, $1, PACKET, 0, 1], ctx_swap[sig1]
=== a read that overlaps a write in flight
immed[$0, 0]
mem[write32, $0, PACKET, 0, 1], sig_done[sig1]
mem[read32, $1, PACKET, 3, 1], sig_done[sig2]
ctx_arb[sig1, sig2]
=== a wait for nothing
ctx_arb[sig1]
=== an exit with a command in flight
mem[read32, $0, PACKET, 0, 1], sig_done[sig1]
=== a branch to nowhere
br[.5]
=== no exit
br_bset[gprA_22, 0, firmware_done#]
=== a word with no meaning
.word 0xa100300801
=== a loop that never ends
again#: br[again#]
=== the stack in the second instruction
nop
immed[*l$index0, 1]
---
the stack in the third instruction
    word 2: local-memory index 0 is not ready until the fourth instruction of a program
    with inferences: XDP_PASS
    static: the same
an index two cycles after its write
    word 3: local-memory index 3 is used too soon after it is written: 3 cycle(s) must lie between, so 1 more
    static: the same
a taken branch covers the latency
    XDP_PASS
a hazard on a path that this packet does not take
    XDP_PASS
    static: word 2: local-memory index 3 is used too soon after it is written: 3 cycle(s) must lie between, so 2 more
a hazard carried round a loop
    word 4: local-memory index 3 is used too soon after it is written: 3 cycle(s) must lie between, so 3 more
    static: the same
the key's index written in a call's defer slot
    word 0: local-memory index 0 is used too soon after it is written: 3 cycle(s) must lie between, so 2 more
    static: the same
an indirect shift after immed
    word 1: an indirect shift must come directly after the alu or alu_shf whose left operand is the amount
    static: the same
an indirect shift at the target of a branch
    word 2: an indirect shift must come directly after the alu or alu_shf whose left operand is the amount
    static: the same
falling out of a defer slot is adjacent
    XDP_PASS, 0x00000008
indirect_ref after a swap
    word 2: this must come directly after the instruction whose result supplies its sign or overrides
    static: the same
local_csr_rd without its immed
    word 1: local_csr_rd must be followed at once by an immed of 0
    static: the same
a multiplication that skips a step
    word 2: a multiplication must run unbroken from `start` through each step to `last`, on the same operands
    static: the same
crc twice running
    word 1: the CRC unit is used too soon after it is written: 1 cycle(s) must lie between, so 1 more
    static: the same
a branch in a defer slot
    word 0: a defer slot cannot hold a branch
    static: the same
a command in a defer slot
    word 0: a defer slot cannot hold a command
    static: the same
defer slots that run into the padding
    word 0: the program ends before this instruction's defer slots do
    static: the same
a read used in its own defer slot
    word 1: transfer register 1 belongs to a command that has not been waited for
    static: the same
a read used before its signal, with an overridden count
    word 2: transfer register 9 belongs to a command that has not been waited for
    static: the same
a read used after its signal
    XDP_PASS, 0x00010203
a read used after polling
    XDP_PASS, 0x00010203
a write's register reused before its signal
    word 2: transfer register 0 belongs to a command that has not been waited for
    static: the same
one signal for two commands
    word 1: signal 1 already belongs to a command that has not been waited for
    static: the same
a read that overlaps a write in flight
    word 2: it is not settled that the firmware leaves signal 2 free; signal 1 is
    with inferences: word 2: two commands in flight touch the same bytes, and no order between them is promised
    static: the same
    static: word 3: it is not settled that the firmware leaves signal 2 free; signal 1 is
a wait for nothing
    word 0: this waits for signal 1, which no command will raise
    static: the same
an exit with a command in flight
    word 1: control passes to the firmware while a command has not been waited for
    static: the same
a branch to nowhere
    word 0: address 5 is neither in the program nor an entry point of the firmware
    static: the same
no exit
    word 0: execution runs past the last instruction, instead of branching to the done address
    static: the same
a word with no meaning
    word 0: the meaning of this word is undefined or not settled
    static: the same
a loop that never ends
    word 0: the program has not finished after 20000000 instructions
the stack in the second instruction
    word 1: local-memory index 0 is not ready until the fourth instruction of a program
    static: the same
