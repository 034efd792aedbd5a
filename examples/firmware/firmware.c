// For the LM3S6965 of QEMU's lm3s6965evb. It greets, and then answers each line with its number since power-on.

#define UART_DATA (*(volatile unsigned *)0x4000C000)
#define UART_FLAGS (*(volatile unsigned *)0x4000C018)
#define NOTHING_RECEIVED 0x10
#define END_OF_RAM 0x20010000

static void print(const char *text) {
    while (*text) UART_DATA = *text++;
}

static void print_number(unsigned number) {
    if (number > 9) print_number(number / 10);
    UART_DATA = '0' + number % 10;
}

void reset(void) {
    print("firmware " VERSION " is ready\r\n");
    for (unsigned lines = 0;;) {
        while (UART_FLAGS & NOTHING_RECEIVED) continue;
        if ((UART_DATA & 0xFF) == '\n') {
            print("line ");
            print_number(++lines);
            print("\r\n");
        }
    }
}

// At power-on, the processor takes its stack and its first instruction from the start of the flash.
__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)END_OF_RAM, reset};
