/* Answer ICMP echo requests for our own IPv4 addresses without waking the host. */
#include "xdp.uc"

#define LOCAL_ADDRESSES 1   // table id
#define HEADERS_SIZE 42     // Ethernet, IPv4 without options, ICMP
#define ICMP 1
#define ECHO_REQUEST 8
#define REPLY_TTL 64

// Sends on a word that was read. The two sides of a transfer register are separate stores.
#macro copy(to, from)
    alu[to, --, B, from]
#endm

// Leaves in the high half of `folded` the ones' complement sum of the halves of `word`.
// `folded` may be `word`.
#macro fold(folded, word)
    .begin
    .reg turned
    alu_shf[turned, --, ~B, word, >>rot16]
    alu[folded, word, -, turned]
    .end
#endm

// Words are read little-endian, so byte 0 of each is the first on the wire.
.begin
    .reg $type $version $fragment $protocol $source $destination $icmp
    .xfer_order $type $version $fragment $protocol $source $destination $icmp
    mem[read32_swap, $type, PACKET, 10, 7], ctx_swap[done], defer[2]
        load_length()

    .if_unsigned (length < HEADERS_SIZE || byte($type, 2) != 0x08 || byte($type, 3) != 0x00)
        br[pass#]
    .endif
    .if (byte($version & 0xf, 0) != 5 || byte($protocol, 1) != ICMP)
        br[pass#]
    .endif
    alu_shf[--, 0xc0, ~AND, $fragment, >>16]    ; the offset and "more fragments"
    bne[pass#]
    .if (byte($icmp, 0) != ECHO_REQUEST || byte($icmp, 1) != 0)
        br[pass#]
    .endif
    alu[KEY, --, B, $destination]
.end

lookup(LOCAL_ADDRESSES)
beq[pass#]
.reg $answer
mem[read32_swap, $answer, VALUE, 1], ctx_swap[done]
alu[--, --, B, $answer]
beq[firmware_done#], defer[1]
    set_verdict(XDP_DROP)

// Build the reply in place. Each command's defer slots prepare the data for it, or for a later one.
.reg $from[2] $type_and_length $id_and_fragment $ttl $source $destination $icmp $to[2]
.xfer_order $from $type_and_length $id_and_fragment $ttl $source $destination $icmp
.reg ttl_and_protocol, sum

mem[read32_swap, $from, PACKET, 6, 8], ctx_swap[done], defer[2]
    immed[ttl_and_protocol, ICMP << 8 | REPLY_TTL]
    set_verdict(XDP_TX)
mem[read32_swap, $to, PACKET, 0, 2], ctx_swap[done], defer[2]
    copy($source, $destination)
    copy($destination, $source)

// Exchange the Ethernet addresses.
#macro write_address(address, offset)
    mem[write8_swap, address, PACKET, offset, 6], ctx_swap[done], defer[2]
    #for WORD [0, 1]
        copy(address[WORD], address[WORD])
    #endloop
#endm
write_address($from, 0)
write_address($to, 6)

// The IP checksum, in the high half of $ttl, takes up the change in the TTL.
alu[sum, $ttl, AND, 0xff]
alu[sum, sum, -, REPLY_TTL]
alu[sum, sum, -carry, 0]
ld_field[sum, 1100, $ttl]
fold(sum, sum)
alu_shf[sum, --, B, sum, >>16]
alu_shf[$ttl, ttl_and_protocol, OR, sum, <<16]

// The ICMP checksum takes up the old type, and the new type and code are both 0.
fold(sum, $icmp)
mem[write32_swap, $ttl, PACKET, 22, 4], ctx_swap[done], defer[2]
    alu_shf[sum, --, B, sum, >>16]
    alu_shf[$icmp, --, B, sum, <<16]
br[firmware_done#]

pass#:
finish(XDP_PASS)
