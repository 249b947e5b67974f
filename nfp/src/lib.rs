//! The NFP microengine: encoding, assembler, disassembler and simulator.
