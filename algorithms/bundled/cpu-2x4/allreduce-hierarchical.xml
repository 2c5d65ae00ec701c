<algo name="hierarchical_allreduce" proto="Simple" nchannels="1" nchunksperloop="4" ngpus="8" coll="allreduce" inplace="1" outofplace="1" minBytes="0" maxBytes="0">
 <gpu id="0" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="1" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="2" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="3" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="4" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="5" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="6" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="7" i_chunks="4" o_chunks="4" s_chunks="0">
  <tb id="0" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="3" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
</algo>
