<!-- Eight AMD GPUs, each with an XGMI link to every other, on two NUMA nodes of 32 CPUs. -->
<system version="2">
  <cpu numaid="0" affinity="00000000,ffffffff">
    <pci busid="0000:10:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="0" gcn="gfx942">
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
    <pci busid="0000:20:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="1" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
    <pci busid="0000:30:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="2" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
    <pci busid="0000:40:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="3" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffffffff,00000000">
    <pci busid="0000:50:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="4" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
    <pci busid="0000:60:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="5" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
    <pci busid="0000:70:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="6" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:80:00.0" count="1"/>
      </gpu>
    </pci>
    <pci busid="0000:80:00.0" class="0x120000" vendor="0x1002">
      <gpu dev="7" gcn="gfx942">
        <xgmi target="0000:10:00.0" count="1"/>
        <xgmi target="0000:20:00.0" count="1"/>
        <xgmi target="0000:30:00.0" count="1"/>
        <xgmi target="0000:40:00.0" count="1"/>
        <xgmi target="0000:50:00.0" count="1"/>
        <xgmi target="0000:60:00.0" count="1"/>
        <xgmi target="0000:70:00.0" count="1"/>
      </gpu>
    </pci>
  </cpu>
</system>
