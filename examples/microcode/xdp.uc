/* The firmware's side of an XDP program: where the packet is, how to use a map, and how to finish. */
#ifndef XDP_UC
#define XDP_UC

#define XDP_ABORTED 0x82
#define XDP_DROP    0x22
#define XDP_PASS    0x11
#define XDP_TX      0x44

#define PACKET_SIZE *l$index1       // bits 13:0; the rest of the word is the firmware's
#define PACKET      *l$index1[2]    // the address of the first byte
#define KEY         *l$index0       // the bottom of the stack

.areg verdict 0
.areg table 0
.breg return_address 0
.breg length 22

// A lookup leaves a 40-bit pointer in two registers. Offsets are added to the low one.
.areg value_low 0
.breg value_high 1
#define VALUE value_high, <<8, value_low

.sig done

// Two instructions. Helpers need the length as well.
#macro load_length()
    immed[length, 0x3fff]
    alu[length, length, AND, PACKET_SIZE]
#endm

#macro set_verdict(code)
    immed[verdict, code, <<16]
#endm

#macro finish(code)
    br[firmware_done#], defer[1]
        set_verdict(code)
#endm

// Looks up KEY. Afterwards the flags say whether it was missing.
#macro lookup(table_id)
    br[firmware_lookup#], defer[2]
        immed[table, table_id]
        load_addr[return_address, back#]
back#:
    alu[--, value_low, OR, value_high]
#endm

// Adds `amount`, which must fit 16 bits, to the 64-bit counter at VALUE, without waiting.
// `add64` is a register that holds ADD64.
#define ADD64 0xc90
#macro count(add64, amount)
    alu_shf[--, add64, OR, amount, <<16]
    mem[add_imm, --, VALUE, 1], indirect_ref
#endm

#endif
