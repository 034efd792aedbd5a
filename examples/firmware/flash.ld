ENTRY(reset)
SECTIONS { .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } }
