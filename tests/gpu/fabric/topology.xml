<!-- The stand-in driver's first four GPUs and the fabric's adapters: two GPUs and an adapter on each PCI switch. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:d0:00.0" class="0x060400">
      <pci busid="0000:f0:00.0" class="0x030200" vendor="0x10de"/>
      <pci busid="0000:f1:00.0" class="0x030200" vendor="0x10de"/>
      <pci busid="0000:e0:00.0" class="0x020700"/>
    </pci>
    <pci busid="0000:d1:00.0" class="0x060400">
      <pci busid="0000:f2:00.0" class="0x030200" vendor="0x10de"/>
      <pci busid="0000:f3:00.0" class="0x030200" vendor="0x10de"/>
      <pci busid="0000:e1:00.0" class="0x020700"/>
    </pci>
  </cpu>
</system>
