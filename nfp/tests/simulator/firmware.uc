=== the firmware's register
immed[gprB_23, 0]
=== the firmware's transfer registers, through a count
mem[read32, $30, PACKET, 0, 3], ctx_swap[sig1]
=== the firmware's signal
mem[read32, $0, PACKET, 0, 1], ctx_swap[sig8]
=== the packet vector's index
local_csr_wr[ActLMAddr1, gprA_22]
=== the same, by post-increment
alu[--, --, B, *l$index1++]
=== the firmware's word of the packet vector
immed[*l$index1[3], 0]
=== the firmware's bits of the length word
immed[*l$index1, 60]
=== the word above the stack
immed[gprB_1, 512]
alu[gprA_1, gprA_22, +, gprB_1]
local_csr_wr[ActLMAddr3, gprA_1]
settle()
immed[*l$index3, 0]
=== a write past the end of the packet
immed[$0, 0]
mem[write32, $0, PACKET, 61, 1], ctx_swap[sig1]
=== a write into headroom that never becomes packet
immed[$0, 0]
alu[gprA_1, PACKET, -, 4]
mem[write32, $0, gprA_1, 0, 1], ctx_swap[sig1]
=== the same, and then the packet grows
immed[$0, 0x1234]
alu[gprA_1, PACKET, -, 4]
mem[write32, $0, gprA_1, 0, 1], ctx_swap[sig1]
alu[PACKET, --, B, gprA_1]
alu[*l$index1, *l$index1, +, 4]
=== growing past the headroom
alu[PACKET, PACKET, -, 93]
alu[*l$index1, *l$index1, +, 93]
=== growing the tail
alu[*l$index1, *l$index1, +, 1]
=== shrinking to 13 bytes
alu[*l$index1, *l$index1, -, 51]
=== choosing queue 3
alu[*l$index1[4], *l$index1[4], OR, 0x10]
ld_field[*l$index1[6], 0001, 3]
=== not an exit code
br[firmware_done#], defer[1]
immed[gprA_0, 2]
=== cls_bpf: stolen
br[firmware_done#], defer[1]
immed[gprA_0, 0x02, <<16]
=== cls_bpf: shot
br[firmware_done#], defer[1]
immed[gprA_0, 0x22, <<16]
=== cls_bpf: passed
nop
=== a helper keeps register 19 and destroys register 20
immed[gprA_19, 0x12]
immed[gprB_20, 0x34]
find_entry()
alu[gprA_12, --, B, gprA_19]
ld_field[gprA_12, 0010, gprB_20, <<8]
=== a helper without the packet's length
br[firmware_lookup#], defer[2]
immed[gprA_0, 1]
load_addr[gprB_0, end#]
=== a table that does not exist
call(firmware_lookup#, 3)
=== corenic has no update
call(firmware_update#, 2)
=== a lookup destroys the rest of the key's word
settle()
immed[*l$index0, 0x1234]
call(firmware_lookup#, 2)
alu[gprA_12, --, B, *l$index0]
=== a load may run three bytes past a value
find_entry()
alu[gprA_0, gprA_0, +, 15]
mem[read32_swap, $0, gprB_1, <<8, gprA_0, 1], ctx_swap[sig1]
alu[gprA_12, --, B, $0]
=== but not four
find_entry()
mem[read32_swap, $0, gprB_1, <<8, gprA_0, 5], ctx_swap[sig1]
=== a value pointer is not a flat address
find_entry()
mem[read32_swap, $0, gprA_0, 0, 1], ctx_swap[sig1]
=== a 64-bit addition carries in host order, and its counter then reads as junk
find_entry()
immed[$0, 0x6000, <<16]
immed[$1, 1]
mem[add64, $0, gprB_1, <<8, gprA_0, 1], ctx_swap[sig1]
alu[gprA_0, gprA_0, +, 6]
mem[read32_swap, $0, gprB_1, <<8, gprA_0, 1], ctx_swap[sig1]
alu[gprA_12, --, B, $0]
=== a store to a counter
find_entry()
immed[$0, 1]
mem[add, $0, gprB_1, <<8, gprA_0, 1], ctx_swap[sig1]
mem[write32_swap, $0, gprB_1, <<8, gprA_0, 1], ctx_swap[sig1]
=== an update
alu[gprA_1, gprA_22, +, 4]
local_csr_wr[ActLMAddr2, gprA_1]
immed[gprA_8, 0], gpr_wrboth
immed[gprA_9, 0], gpr_wrboth
immed[*l$index0, 7]
immed[*l$index0[1], 0x1234]
call(firmware_update#, 2)
alu[gprA_12, --, B, gprA_0]
=== an update with its flags in one bank
local_csr_wr[ActLMAddr2, gprA_22]
immed[gprA_8, 0]
immed[gprA_9, 0]
immed[*l$index0, 7]
call(firmware_update#, 2)
=== deleting what is not there: -ENOENT
settle()
immed[*l$index0, 7]
call(firmware_delete#, 2)
alu[gprA_12, --, B, gprA_0]
=== an event with two bytes of stack and three of the packet
#macro argument(number, value)
immed[gprA_/**/number, value], gpr_wrboth
#endm
argument(4, 1)
argument(5, 0)
argument(6, -1)
argument(7, 3)
alu[gprA_8, --, B, gprA_22], gpr_wrboth
argument(9, 0)
argument(10, 2)
argument(11, 0)
immed[gprA_1, 6]
immed[*l$index0, 0x1234]
call(firmware_event_output#, 0)
---
the firmware's register
    word 0: gprB_23 belongs to the firmware, and must not be written
    static: the same
the firmware's transfer registers, through a count
    word 0: $xfer_32 belongs to the firmware, and must not be written
    static: the same
the firmware's signal
    word 0: signal 8 belongs to the firmware
    static: the same
the packet vector's index
    word 0: CSR ActLMAddr1 belongs to the firmware, and must not be written
    static: the same
the same, by post-increment
    word 0: CSR ActLMAddr1 belongs to the firmware, and must not be written
    static: the same
the firmware's word of the packet vector
    word 0: *l$index1[3] is local memory at 0x14c, which belongs to the firmware and must not be written
the firmware's bits of the length word
    word 1: bits of packet vector word 0 that belong to the firmware have changed
the word above the stack
    word 6: *l$index3 is local memory at 0x800, which belongs to the firmware and must not be written
a write past the end of the packet
    word 1: this accesses bytes 61..65 of the packet as it arrived, but only 0..64 are within reach
a write into headroom that never becomes packet
    word 3: this accesses bytes -4..0 of the packet as it arrived, but only 0..64 are within reach
the same, and then the packet grows
    XDP_PASS, 68 bytes [00, 00, 12, 34, 00, 01, 02, 03]
growing past the headroom
    word 2: the firmware does not allow moving the packet's start this far
growing the tail
    word 1: the firmware does not allow growing the packet's tail
shrinking to 13 bytes
    word 1: the firmware does not allow a packet shorter than 14 bytes
choosing queue 3
    XDP_PASS, queue Some(3)
not an exit code
    word 0: 0x2 is not an exit code for this kind of program
cls_bpf: stolen
    TC_ACT_STOLEN
cls_bpf: shot
    TC_ACT_SHOT
cls_bpf: passed
    TC_ACT_UNSPEC
a helper keeps register 19 and destroys register 20
    XDP_PASS, 0x0000??12
a helper without the packet's length
    word 0: the lookup helper needs the packet's length in gprB_22
a table that does not exist
    word 2: no map has the id 3
corenic has no update
    word 2: address 512 is neither in the program nor an entry point of the firmware
    static: the same
a lookup destroys the rest of the key's word
    XDP_PASS, 0x????1234
a load may run three bytes past a value
    XDP_PASS, 0x??????af
but not four
    word 9: this accesses bytes 0..20 of a map value of 16 bytes
a value pointer is not a flat address
    word 9: 0x1000 is not an address in the packet's buffer
a 64-bit addition carries in host order, and its counter then reads as junk
    XDP_PASS, 0xa9a8????, array [[a0, a1, a2, 03, a6, a5, a6, a7, a8, a9, aa, ab, ac, ad, ae, af]]
a store to a counter
    word 11: the word at byte 0 of a map value is both added to and stored to, but counters are byte-reversed
an update
    XDP_PASS, 0x00000000, hash [[34, 12, 00, 00]]
an update with its flags in one bank
    word 6: the update helper needs its flags in registers 8 and 9 of both banks
deleting what is not there: -ENOENT
    XDP_PASS, 0xfffffffe
an event with two bytes of stack and three of the packet
    XDP_PASS, [Event { map: MapId(00), data: [34, 12], packet: [00, 01, 02] }]
